"""Choose a token from a row of logits, by the rules of the runtime's `Sampler`."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from sparkport.export.genai.speculative.protocol import TAIL, Fields
from sparkport.export.genai.stage import HostGraph


class Sampler:
    """A sampler whose random numbers follow from the seed and the position, so that a draft cannot change the
    answer.
    """

    def __init__(self, g: HostGraph, fields: Fields, vocab: int) -> None:
        self._vocab, self._answer = vocab, g.Reshape(fields.whole("answer"), [1])
        self._temperature, self._top_p, self._min_p = map(fields.real, ("temperature", "top_p", "min_p"))
        self._penalties = [fields.real(f"{name}_penalty") for name in ("repetition", "presence", "frequency")]
        self._top_k, self._seed = fields.whole("top_k"), g.cast(fields.whole("seed"), "uint64")
        neutral = [g.Equal(value, inert) for value, inert in zip(self._penalties, (1.0, 0.0, 0.0), strict=True)]
        self._biases = fields.tail(g.Mul(fields.whole("biases"), 2))
        self._unpenalised = reduce(g.And, neutral, g.Not(fields.flag("biases")))
        self._samples = g.And(g.Greater(self._temperature, 0.0), fields.flag("choose"))
        self._plain = g.And(self._unpenalised, g.Not(self._samples))

    def choose(self, g: HostGraph, logits: ir.Value, best: ir.Value, text: ir.Value) -> ir.Value:
        """Return the token [1] that follows `text`. `best` is the likeliest, which is known already."""

        def otherwise(g: HostGraph) -> list[ir.Value]:
            scores = self.penalised(g, logits, text)
            return [g.branch(self._samples, lambda g: [self._draw(g, scores, text)], lambda g: [g.ArgMax(scores)])]

        return g.branch(self._plain, lambda _: [best], otherwise)

    def penalised(self, g: HostGraph, logits: ir.Value, text: ir.Value) -> ir.Value:
        repetition, presence, frequency = self._penalties

        def penalise(g: HostGraph) -> list[ir.Value]:
            seen, answer = g.Gather(logits, text), g.Slice(text, self._answer, g.Shape(text))
            seen = g.Where(g.Less(seen, 0.0), g.Mul(seen, repetition), g.Div(seen, repetition))
            scores = g.ScatterElements(logits, text, seen)
            scores = g.ScatterElements(scores, answer, g.Sub(g.Gather(scores, answer), presence))
            scores = g.ScatterElements(scores, answer, g.Expand(g.Neg(frequency), g.Shape(answer)), reduction="add")
            tokens, biases = (g.Slice(self._biases, [at], [TAIL], [0], [2]) for at in (0, 1))
            return [g.ScatterElements(scores, g.cast(tokens, "int64"), g.cast(biases, "float32"), reduction="add")]

        return g.branch(self._unpenalised, lambda _: [logits], penalise)

    def _draw(self, g: HostGraph, logits: ir.Value, text: ir.Value) -> ir.Value:
        chances = g.Softmax(g.Div(logits, g.Max(self._temperature, 1e-20)))
        limited = g.Greater(self._top_k, 0)

        def truncated(g: HostGraph) -> list[ir.Value]:
            # No token below this chance can be in the nucleus, and leaving them out spares most of the sort.
            likely = g.GreaterOrEqual(chances, g.Div(g.Sub(1.0, self._top_p), float(self._vocab)))
            count = g.cast(g.ReduceSum(g.cast(likely, "float32")), "int64")
            kept, tokens = g.TopK(chances, g.Clip(g.Where(limited, self._top_k, count), 1, self._vocab), outputs=2)
            nucleus = g.Mul(g.Max(self._top_p, 1e-20), g.Where(limited, g.ReduceSum(kept), 1.0))
            return [self._pick(g, g.Where(g.Less(g.CumSum(kept, 0, exclusive=1), nucleus), kept, 0.0), text, tokens)]

        truncates = g.Or(limited, g.Less(self._top_p, 1.0))
        return g.branch(truncates, truncated, lambda g: [self._pick(g, chances, text, None)])

    def _pick(self, g: HostGraph, weights: ir.Value, text: ir.Value, tokens: ir.Value | None) -> ir.Value:
        enough = g.GreaterOrEqual(weights, g.Mul(g.Min(self._min_p, 1.0), g.ReduceMax(weights)))
        edges = g.CumSum(g.cast(g.Mul(weights, g.cast(enough, "float32")), "float64"), 0)
        point = g.Mul(_uniform(g, self._seed, g.Size(text)), g.Gather(edges, -1))
        at = g.cast(g.ReduceSum(g.cast(g.LessOrEqual(edges, point), "float32")), "int64")
        return g.Gather(tokens, at) if tokens else at


def _uniform(g: HostGraph, seed: ir.Value, position: ir.Value) -> ir.Value:
    """Return a float64 in [0, 1) by SplitMix64. onnxruntime's own random numbers take no seed from an input."""

    def number(value: int) -> np.ndarray:
        return np.array(value, np.uint64)

    def shifted(x: ir.Value, bits: int) -> ir.Value:
        return g.BitShift(x, number(bits), direction="RIGHT")

    x = g.Add(g.BitShift(seed, number(24), direction="LEFT"), g.cast(position, "uint64"))
    for factor, bits in ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31)):
        x = g.Mul(x, number(factor))
        x = g.BitwiseXor(x, shifted(x, bits))
    return g.Mul(g.cast(shifted(x, 11), "float64"), np.array(2.0**-53))
