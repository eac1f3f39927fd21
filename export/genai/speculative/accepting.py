"""After the head: choose a token at each row, and walk down the draft for as long as it guessed that token."""

from math import gcd

import numpy as np
import onnx_ir as ir

from sparkport.export.genai.layout import PackageLayout
from sparkport.export.genai.scores import SCORES, HeadRows
from sparkport.export.genai.speculative.archive import reach
from sparkport.export.genai.speculative.drafting import FOLLOWERS, Learnt
from sparkport.export.genai.speculative.protocol import DEPTH, SAID, Fields
from sparkport.export.genai.speculative.sampling import Sampler
from sparkport.export.genai.stage import HostGraph, PipelineStage
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import GraphKey, Manifest

_SURE, _BLOCK = np.array([1e30], np.float32), 64


def accept(layout: PackageLayout, key: GraphKey, manifest: Manifest, data: DataFile) -> PipelineStage:
    """Choose each token as if there were no draft, which only decides how far the step gets."""
    g, vocab = HostGraph(f"accept_{layout.label(key)}", data), layout.spec.vocab
    rows = 1 if key == layout.prompt else key.tokens
    fields, head = Fields(g), HeadRows(g, layout, manifest, rows)
    history, sampler, end = g.input("history", "int64", ("length",)), Sampler(g, fields, vocab), fields.whole("end")
    edges = g.Identity([-1]) if key == layout.prompt else g.input("edges", "int64", (rows,))
    width, chooses = g.Mul(fields.whole("logits"), [vocab]), fields.flag("choose")
    is_forced, forced, known = fields.flag("forced"), g.cast(fields.tail(DEPTH + 1), "int64"), g.Shape(history)

    def step(g: HostGraph, row: ir.Value, text: ir.Value) -> list[ir.Value]:
        logits = head.logits(g, row)
        highest, likeliest = _top(g, logits, vocab)
        token = sampler.choose(g, logits, g.Gather(likeliest, [0]), text)
        token = g.Where(is_forced, g.Gather(forced, g.Sub(g.Shape(text), known)), token)
        text = g.Concat(text, token, axis=0)
        matches = g.cast(g.Equal(edges, g.Add(g.Mul(row, vocab), token)), "float32")
        child = g.ArgMax(matches, keepdims=0)  # row 0 is nobody's child
        stops = g.any(g.Equal(token, [*manifest.chat.stop, -1]))
        goes_on = g.And(g.And(g.And(g.Greater(child, 0), chooses), g.Not(stops)), g.Less(g.Size(text), end))
        return [goes_on, child, text, row, likeliest, g.Softmax(highest), g.Slice(logits, [0], width)]

    _, text, path, followers, shares, chosen_from = g.loop(DEPTH + 1, step, row=("int64", 0), text=("int64", history))
    kept, last = g.Slice(text, [0], [-1]), g.Slice(text, [-1], g.Shape(text))
    scores = g.branch(
        chooses,
        lambda g: [g.ScatterElements(g.Expand(0.0, [vocab]), last, _SURE)],
        lambda g: [sampler.penalised(g, head.logits(g, 0), history)],
    )
    g.output(SCORES, g.Reshape(scores, [1, 1, vocab]), "float32", (1, 1, vocab))
    accepted = g.Slice(text, known, [-1])
    said = g.Concat(g.Shape(accepted), reach(g, layout, g.Shape(kept)), accepted, [0] * DEPTH, axis=0)
    g.output("said", g.cast(g.Slice(said, [0], [SAID]), "int32"), "int32", (SAID,))
    g.output("next_history", kept, "int64", ("next_length",))
    g.output("path", path, "int64", ("accepted",))
    # genai would drop a plain output of this name after a token step, since a stage of the prompt has it too.
    g.output("next_chosen_from", chosen_from, "float32", ("accepted", "vocab"))
    if layout.token.tokens > 1:
        learnt = Learnt.of_prompt(g, history) if key == layout.prompt else Learnt.read(g)
        learnt.write(g, text, followers, shares)
    return g.save([key], last_chunk_only=True)


def _top(g: HostGraph, logits: ir.Value, vocab: int) -> tuple[ir.Value, ir.Value]:
    """Return the highest logits and their tokens. Looking only in the blocks with the highest peaks is far quicker."""
    size = gcd(vocab, _BLOCK) if vocab >= FOLLOWERS * _BLOCK else 1
    blocks = g.Reshape(logits, [-1, size])
    _, best = g.TopK(g.ReduceMax(blocks, [1], keepdims=0), [FOLLOWERS], outputs=2)
    highest, at = g.TopK(g.Reshape(g.Gather(blocks, best), [-1]), [FOLLOWERS], outputs=2)
    return highest, g.Add(g.Mul(g.Gather(best, g.Div(at, size)), size), g.Mod(at, size))
