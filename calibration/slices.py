"""Quantise one slice: its layers in order, then its head, then its graphs."""

import numpy as np
import onnx_ir as ir

from calibration.moments import Moments
from calibration.qdq import quantise_graph
from calibration.ranges import Ranges, choose_encodings, constant_encoding
from calibration.rebase import Rebased, Statistics, fold_norm, residual_basis
from calibration.recipe import Recipe
from calibration.rotation import read_through
from calibration.rounding import round_matrix
from calibration.samples import Samples, whole
from calibration.segments import Segment, matrix_groups
from calibration.spool import Spool
from calibration.sweep import Sweep
from export.builder import serialised, stage_of
from export.graph import head_pieces, slice_graph
from export.layer import Form
from export.store import SliceWriter
from export.weights import Weights
from runtime.backends.cpu import cpu_session, run_session
from runtime.basis import Basis
from runtime.encoding import Array, Encoding, Tensors
from runtime.errors import SparkportError
from runtime.manifest import Slice, WeightFormat
from runtime.progress import track
from runtime.signature import Signature, input_stage

_STATISTICS_TOKENS = 1024
_LOGIT_ROWS = 1024
_SCORED_ROWS = 32
_SCORED_SAMPLES = 8


def probed(samples: Samples) -> list[int]:
    """The samples that also run through the plain float layers: a few for statistics, and the held-out ones."""
    count = min(len(samples.fitted), -(-_STATISTICS_TOKENS // samples.tokens))
    return [*np.linspace(0, len(samples.fitted) - 1, count).astype(int).tolist(), *samples.held_out]


class SliceQuantiser:
    """The spool holds the slice's input as (stream, "x", sample), and afterwards its output."""

    def __init__(
        self, weights: Weights, recipe: Recipe, samples: Samples, spool: Spool, writer: SliceWriter, rank: bool
    ) -> None:
        self._weights, self._recipe, self._samples, self._spool, self._writer = weights, recipe, samples, spool, writer
        self._spec, self._methods, self._form = weights.spec, writer.settings.methods, Form.of(writer.settings)
        self._layers, self._rank = writer.planned.layers, rank
        self._residual = residual_basis(self._spec, self._methods)
        self._bases = {input_stage(self._layers.start): self._residual}
        self._ranges = Ranges()
        self._formats: dict[str, WeightFormat] = {}
        self._held_logits: Array | None = None

    def run(self, entry: Encoding | None) -> Slice:
        """`entry` is the encoding that the slice before ended in."""
        samples, writer, first = self._samples, self._writer, input_stage(self._layers.start)
        held_inputs = Spool(self._spool.folder / "held")
        for sample in samples.held_out:
            held_inputs[sample,] = self._spool["plain", "x", sample]
        for sample in samples.fitted if entry is None else ():
            self._ranges.observe(first, self._spool["rounded", "x", sample])
        for layer in track(self._layers, f"Calibrating {writer.planned.name}"):
            self._layer(layer)
        if writer.planned.head:
            self._head()
        if overflowed := [stage for stage, peak in self._ranges.peaks.items() if not np.isfinite(peak)]:
            raise SparkportError(f"{overflowed[0]} is not finite in float32. Check the weights and the samples.")
        signature = Signature(samples.geometry, self._layers, writer.planned.head, samples.tokens)
        encodings = choose_encodings(
            slice_graph(signature, self._form),
            self._ranges.peaks,
            self._recipe,
            samples.record.tokens,
            {first: entry} if entry else {},
        )

        def build(signature: Signature) -> ir.Graph:
            return quantise_graph(slice_graph(signature, self._form), encodings, writer.data.tensors)

        writer.add_bases(self._bases)
        snr = self._held_out_snr(build(signature), encodings, held_inputs) if samples.held_out else None
        return writer.finish(build, encodings=encodings, quantised_weights=self._formats, snr_db=snr)

    def _layer(self, layer: int) -> None:
        plain = self._weights.layer(layer)
        self._writer.tables |= self._samples.enter(self._spool, layer, plain)
        rebased = Rebased(self._spec, layer, plain, self._methods, self._probe(layer, plain))
        self._bases |= rebased.bases
        x = self._spool["rounded", "x", 0]
        sweep = Sweep(self._samples.layer_graph(layer, self._form), layer, rebased, self._samples, self._spool)
        sweep.run(self._methods, self._ranges, self._round)
        for name, values in rebased.weights.items():
            if name.endswith(".matrix"):
                self._store(round_matrix(values, 8).tensors(name))
            elif name not in self._formats:
                self._store_constant(name, values)
            elif self._rank and self._formats[name].bits == 4:
                self._formats[name] = self._formats[name].replace(sensitivity=sweep.sensitivity(name, x))

    def _probe(self, layer: int, weights: Tensors) -> Statistics | None:
        samples, stages = self._samples, [f"layer{layer}.{s}" for s in ("q_rope", "k_rope", "v_proj", "mlp_product")]
        wanted = bool({"smooth", "balance_keys"} & set(self._methods))
        segment = whole(samples.layer_graph(layer, Form(self._form.gelu)), lambda value: value.name in stages)
        sums: list[Array] = []
        count = 0
        for sample in probed(samples) if wanted else samples.held_out:
            feeds = weights | samples.beside(sample, layer) | {"x": self._spool["plain", "x", sample]}
            tensors = segment.run(feeds.__getitem__)
            self._spool["plain", "x", sample] = tensors["hidden"]
            if sample in samples.fitted:
                q, k, v, product = (tensors[stage][0] for stage in stages)
                means = [x.mean(-2, keepdims=x.ndim == 3) for x in (q**2, k, k**2, v**2, product**2)]
                sums, count = [a + b for a, b in zip(sums, means, strict=True)] if sums else means, count + 1
        if not wanted:
            return None
        q2, k, k2, v2, product2 = (total / count for total in sums)
        if samples.tokens == 1:  # a few tokens say little of the keys, but each brings a whole cache of them
            k, k2 = self._cached_key_moments(layer, k, k2)
        return Statistics(np.sqrt(q2), k, np.sqrt(k2), np.sqrt(v2), np.sqrt(product2))

    def _cached_key_moments(self, layer: int, mean: Array, square: Array) -> tuple[Array, Array]:
        count = 1
        for sample in self._samples.fitted:
            feeds = self._samples.beside(sample, layer)
            keys = feeds["k_cache_0"][0][:, feeds[f"mask_{self._spec.kinds[layer]}"][0, 0, 0, :-1] == 0]
            mean, square = mean + keys.sum(1, keepdims=True), square + (keys**2).sum(1, keepdims=True)
            count += keys.shape[1]
        return mean / count, square / count

    def _head(self) -> None:
        """A piece at a time, since the whole head is the largest matrix by far."""
        samples, spool, gain = self._samples, self._spool, self._weights.head("final_norm.weight")
        folded, basis = fold_norm(gain, self._residual)
        self._bases["final_norm"] = basis
        self._store_constant("final_norm.weight", folded)
        graph = slice_graph(Signature(samples.geometry, range(0), True, samples.tokens), self._form)
        [group] = matrix_groups(graph)
        for value in graph.inputs:
            value.shape = None
        norm = Segment(graph, list(graph)[:1])

        def normed(x: Array, weight: Array = folded) -> Array:
            return norm.run({"x": x, "final_norm.weight": weight}.__getitem__)["final_norm"][0]

        moments = Moments() if {"gptq", "fit_outputs"} & set(self._methods) else None
        stride, rows = -(-len(samples.fitted) * samples.tokens // _LOGIT_ROWS), []
        for sample in samples.fitted:
            h = normed(spool["rounded", "x", sample])
            self._ranges.observe("final_norm", h)
            rows.append(h[-sample * samples.tokens % stride :: stride].copy())
            if moments:
                moments.add(h)
            if moments and "fit_outputs" in self._methods:
                moments.add_exact_inputs(h, normed(spool["exact", "x", sample]))
        first = [spool["first", self._spec.layers][0]] if samples.first_token is not None else []
        held = [spool["plain", "x", sample][0, -_SCORED_ROWS:] for sample in samples.held_out[:_SCORED_SAMPLES]]
        exact_rows = normed(np.concatenate([*first, *held])[None], gain) if first or held else None
        exact = []
        for name in track(group.weights, "Calibrating the head"):
            plain = self._weights.head(name)
            if exact_rows is not None:
                exact.append(exact_rows @ plain)
            self._ranges.observe(
                "logits", np.concatenate(rows) @ self._round(name, read_through(basis, plain), moments)
            )
        if first:
            self._writer.tables["first_logits"] = np.concatenate([piece[0] for piece in exact])
            self._ranges.observe("logits", self._writer.tables["first_logits"])
        if held:
            self._held_logits = np.concatenate(exact, axis=1)[len(first) :].reshape(len(held), -1, self._spec.vocab)

    def _round(self, name: str, weight: Array, moments: Moments | None) -> Array:
        stage = "head" if name in head_pieces(self._spec) else name.removesuffix(".weight")
        if moments:
            weight = moments.fitted(weight)
        feedback = moments.feedback if moments and "gptq" in self._methods else None
        rounded = round_matrix(weight, self._recipe.bits(stage), feedback)
        self._store(rounded.tensors(name))
        self._formats[name] = rounded.format
        return rounded.values()

    def _store(self, tensors: Tensors) -> None:
        for name, array in tensors.items():
            if name not in self._writer.data.tensors:
                self._writer.data.add(name, array)

    def _store_constant(self, name: str, values: Array) -> None:
        encoding = constant_encoding(values)
        self._store({name: encoding.encode(values)})
        for part, value in (("scale", np.float32(encoding.scale)), ("zero_point", np.uint16(encoding.zero_point))):
            self._writer.data.tensors[f"{name}.{part}"] = ir.tensor(np.array(value), name=f"{name}.{part}")

    def _held_out_snr(self, graph: ir.Graph, encodings: dict[str, Encoding], inputs: Spool) -> float:
        """Of the QDQ slice against the float one, both fed the float model's input."""
        samples, session = self._samples, cpu_session(serialised(graph), self._writer.folder)
        stages = {str(value.name): stage_of(value) for value in [*graph.inputs, *graph.outputs]}
        signal = noise = 0.0
        for number, sample in enumerate(samples.held_out[: None if self._held_logits is None else _SCORED_SAMPLES]):
            feeds = {"x": inputs[sample,]}
            for index, layer in enumerate(self._layers):
                feeds |= {
                    name.replace("cache_0", f"cache_{index}"): x for name, x in samples.beside(sample, layer).items()
                }
            codes = {
                name: encodings[stages[name]].encode(self._basis(stages[name]).to_graph(x)) for name, x in feeds.items()
            }
            name = "hidden" if self._held_logits is None else "logits"
            result = self._basis(stages[name]).to_checkpoint(
                encodings[stages[name]].decode(run_session(session, codes)[name])
            )
            exact = self._spool["plain", "x", sample] if self._held_logits is None else self._held_logits[number]
            signal += float(np.sum(exact**2, dtype=np.float64))
            noise += float(np.sum((result[..., -exact.shape[-2] :, :] - exact) ** 2, dtype=np.float64))
        return round(float(10 * np.log10(max(signal, 1e-30) / max(noise, 1e-30))), 2)

    def _basis(self, stage: str) -> Basis:
        return self._bases.get(stage, Basis())
