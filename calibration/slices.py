"""Quantise one slice: its layers in order, then its head, then its graphs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from sparkport.calibration.data.samples import SampleHost, Samples
from sparkport.calibration.data.spool import Spool
from sparkport.calibration.head import HeadSweep
from sparkport.calibration.methods.hessian import Hessian
from sparkport.calibration.methods.rebase import Rebased
from sparkport.calibration.methods.rotate import fold_norm
from sparkport.calibration.methods.statistics import advance_plain
from sparkport.calibration.methods.weigh_outputs import output_hessians
from sparkport.calibration.qdq.graph import quantise_graph
from sparkport.calibration.qdq.ranges import Ranges, choose_encodings, ranges_by_head
from sparkport.calibration.qdq.rounding import round_both_ways, round_in_order, round_matrix
from sparkport.calibration.qdq.weights import WeightPacker, matrix_stage
from sparkport.calibration.recipe import Recipe
from sparkport.calibration.sweep import Sweep
from sparkport.export.builder import serialised
from sparkport.export.graph import slice_graph
from sparkport.export.ops import Form
from sparkport.export.weights import Weights, folded_bases
from sparkport.export.writer import SliceWriter
from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array, Encoding, Tensors
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.bundle.signature import Signature, input_stage
from sparkport.runtime.engine.driver import run_slice
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import track

_SCORED_SAMPLES = 8
_SCORED_LOGITS = 32


class SliceQuantiser:
    """Quantises one slice. The spool holds its input as (stream, "x", sample), and afterwards its output."""

    def __init__(
        self,
        weights: Weights,
        recipe: Recipe,
        samples: Samples,
        spool: Spool,
        writer: SliceWriter,
        residual: Basis,
    ) -> None:
        self._weights, self._recipe, self._samples, self._spool, self._writer = weights, recipe, samples, spool, writer
        self._spec, self._methods, self._form = weights.spec, writer.settings.methods, Form.of(writer.settings)
        self._layers = writer.planned.layers
        self._residual = residual
        self._bases = {input_stage(self._layers.start): self._residual}
        self._ranges, self._packer = Ranges(), WeightPacker(writer.data)

    def run(self, earlier: Mapping[str, Encoding]) -> Slice:
        """Calibrate and write the slice. A tensor that comes from `earlier` slices keeps its encoding."""
        samples, writer, first = self._samples, self._writer, input_stage(self._layers.start)
        scored = samples.held_out[:_SCORED_SAMPLES]
        inputs = {sample: self._spool["plain", "x", sample] for sample in scored}
        for sample in samples.fitted if first not in earlier else ():
            self._ranges.observe(first, self._spool["rounded", "x", sample], samples.opening_rows(sample))
        for layer in track(self._layers, f"Calibrating {writer.planned.name}"):
            self._layer(layer)
        # A huge first row would hide the error of all the others.
        exact = [self._spool["plain", "x", sample][0, samples.opening_rows(sample) :] for sample in scored]
        if writer.planned.head:
            exact = self._head([hidden[-_SCORED_LOGITS:] for hidden in exact])
        if overflowed := [stage for stage, peak in self._ranges.peaks.items() if not np.isfinite(peak)]:
            raise SparkportError(f"{overflowed[0]} is not finite in float32. Check the weights and the samples.")
        signature = Signature(samples.geometry, self._layers, writer.planned.head, samples.tokens)
        encodings = choose_encodings(writer.stages(), self._ranges, self._recipe, samples.record.tokens, earlier)
        self._packer.lift_scales(slice_graph(signature, self._form.joined), encodings)
        by_head, bases = ranges_by_head(writer.stages(), self._ranges, encodings)
        encodings, self._bases = encodings | by_head, self._bases | bases
        self._form = replace(self._form, scores_by_head=frozenset(stage.removesuffix("scores") for stage in bases))

        def build(signature: Signature, form: Form = self._form) -> ir.Graph:
            return quantise_graph(slice_graph(signature, form), encodings, writer.data.tensors)

        writer.add_bases(self._bases)
        snr = (
            self._held_out_snr(signature, build(signature, self._form.joined), encodings, inputs, exact)
            if scored
            else None
        )
        return writer.finish(build, encodings=encodings, quantised_weights=self._packer.formats, snr_db=snr)

    def _layer(self, layer: int) -> None:
        samples, spool, formats = self._samples, self._spool, self._packer.formats
        plain = self._weights.layer(layer)
        statistics = advance_plain(samples, spool, layer, plain, self._form)
        graph = samples.layer_graph(layer, self._form.joined)
        outputs = output_hessians(spool, plain) if "weigh_outputs" in self._methods else {}
        rebased = Rebased(graph.stages, plain, folded_bases(self._spec, layer), outputs)
        rebased.apply(self._methods, statistics, self._residual, self._recipe.four_bits)
        self._bases |= rebased.bases
        sweep = Sweep(graph, layer, rebased, samples, spool)
        sweep.run(self._methods, self._ranges, partial(self._round, outputs=rebased.outputs))
        for name, values in rebased.weights.items():
            if name not in formats:
                self._packer.constant(name, values, graph.stages.weights[name].role)

    def _head(self, held_out: list[Array]) -> list[Array]:
        """Quantise the head, and return the float model's logits for the `held_out` hidden states."""
        gain, self._bases["final_norm"] = fold_norm(self._weights.tensor("final_norm.weight"), self._residual)
        self._packer.constant("final_norm.weight", gain, "vector")
        if self._recipe.fast:
            self._writer.tables["head_gain"] = self._weights.tensor("final_norm.weight") * self._spec.logit_scale
        rows = np.concatenate([np.empty((0, self._spec.hidden), np.float32), *held_out])
        sweep = HeadSweep(self._weights, self._samples, self._spool)
        logits = sweep.run(gain, self._bases["final_norm"], rows, self._methods, self._ranges, self._round)
        return np.split(logits, len(held_out)) if held_out else []

    def _round(self, name: str, weight: Array, hessian: Hessian | None, outputs: Tensors | None = None) -> Array:
        if hessian:
            weight = hessian.fitted(weight)
        factor, order = (hessian.factor, hessian.order) if hessian and "gptq" in self._methods else (None, None)
        bits = self._recipe.bits(matrix_stage(name))
        rounding = partial(round_matrix, bits=bits, factor=factor, block=self._recipe.block)
        if outputs and name in outputs:
            rounding = partial(round_both_ways, round_columns=rounding, hessian=outputs[name])
        rounded = rounding(weight) if order is None else round_in_order(weight, rounding, order)
        self._packer.matrix(name, rounded)
        return rounded.values()

    def _held_out_snr(
        self,
        signature: Signature,
        graph: ir.Graph,
        encodings: dict[str, Encoding],
        inputs: dict[int, Array],
        exact: list[Array],
    ) -> float:
        """Return the SNR of the QDQ slice against the float one, both fed the float model's input."""
        session, (output, *_) = cpu_session(serialised(graph), self._writer.folder), signature.outputs.values()
        bases = defaultdict(Basis, self._bases)

        def run(batch: list[Tensors]) -> list[Tensors]:
            ports = signature.inputs.values()
            codes = {p.name: encodings[p.stage].encode(bases[p.stage].to_graph(batch[0][p.name])) for p in ports}
            values = encodings[output.stage].decode(run_session(session, codes)[output.name])
            return [{output.name: bases[output.stage].to_checkpoint(values)}]

        signal = noise = 1e-30
        for (sample, x), expected in zip(inputs.items(), exact, strict=True):
            result = run_slice([SampleHost(self._samples, sample, signature, x)], run)[0][output.name]
            signal += float(np.sum(expected**2, dtype=np.float64))
            noise += float(np.sum((result[..., -len(expected) :, :] - expected) ** 2, dtype=np.float64))
        return round(float(10 * np.log10(signal / noise)), 2)
