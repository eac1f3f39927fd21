"""Apply changes of basis to a layer. Each leaves its float output as it was, and makes its tensors easier to round."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from sparkport.calibration.methods.balance_keys import query_and_key_bases
from sparkport.calibration.methods.first_token import tame_neurons
from sparkport.calibration.methods.rotate import dense, fold_norm, read_through, rotation, signs
from sparkport.calibration.methods.smooth import channel_scale, value_scale
from sparkport.calibration.methods.statistics import Statistics
from sparkport.export.description import Description, Space, Stage
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array, Tensors


class Rebased:
    """A layer's `weights`, the `bases` of its stages and the Hessians of its matrices' `outputs`, changed in place."""

    def __init__(self, stages: Description, weights: Tensors, bases: dict[str, Basis], outputs: Tensors) -> None:
        self._stages, self.weights, self.bases, self.outputs = stages, weights, bases, outputs

    def apply(self, methods: Collection[str], statistics: Statistics, residual: Basis, four_bits: bool = False) -> None:
        if "values" in statistics and ("rotate" in methods or "smooth" in methods):
            self._values(methods, statistics)
        if "product" in statistics and not {"mix_product", "smooth", "first_token"}.isdisjoint(methods):
            self._product(methods, statistics, four_bits)
        if "experts" in statistics and "first_token" in methods:
            self._experts(tame_neurons(np.ones(1, np.float32), statistics["experts"], four_bits=four_bits))
        self._stream(residual)
        if "smooth" in methods and not self._stages.stream_folds:
            self._norms(statistics)
        if any(stage.applies for stage in self._stages.space("queries")):
            queries, keys = query_and_key_bases(statistics)
            self._at_run_time("queries", queries)
            self._at_run_time("keys", keys)

    def _values(self, methods: Collection[str], statistics: Statistics) -> None:
        """Scale and rotate each head's values. That commutes with attention, and with a gate on whole heads."""
        cache = self._stages.space("values")[1]
        seen = statistics["values"].rms.reshape(cache.heads or 1, 1, -1)
        heads, _, size = seen.shape
        scale = np.tile(signs(size), (heads, 1, 1))
        if "smooth" in methods:
            scale *= value_scale(seen, self._reader("values"), by_head="balance_keys" in methods)
        mixing = rotation(size) if "rotate" in methods else Basis()
        for stage in self._stages.space("values"):
            spread = np.repeat(scale, (stage.heads or heads) // heads, axis=0)
            self._fold(stage, replace(mixing, scale=spread if stage.heads else spread.ravel()))

    def _product(self, methods: Collection[str], statistics: Statistics, four_bits: bool) -> None:
        """Scale the MLP's product through `up_proj`, and rotate it with an op of its own, since that cannot fold."""
        scale = signs(len(statistics["product"].rms))
        if "smooth" in methods:
            scale *= channel_scale(statistics["product"].rms, self._reader("product"))
        scale = tame_neurons(scale, statistics["product"], four_bits=four_bits)
        for stage in self._stages.space("product"):
            mixing = self._mix(stage, rotation(stage.weights[0].shape[0])) if stage.applies else Basis()
            self._fold(stage, replace(mixing, scale=scale))

    def _experts(self, scale: Array) -> None:
        """Scale the experts' neurons. Each group of experts has its own matrices, and takes its part of the scale."""
        space = self._stages.space("experts")
        self.bases |= {stage.name: Basis(scale=scale) for stage in space}
        for up, down in zip(space[0].weights, self._matrices(space[-1]), strict=True):
            part, scale = np.split(scale, [up.shape[1]])
            self._into(up.name, Basis(scale=part))
            self.weights[down] = read_through(Basis(scale=part), self.weights[down])

    def _stream(self, basis: Basis) -> None:
        self.bases |= {stream.name: basis for stream in self._stages.space("stream")}
        if basis.scale is None:
            return
        for norm in self._stages.stream_norms:
            [gain] = norm.weights
            self.weights[gain.name], normed = fold_norm(self.weights[gain.name], basis)
            self._fold(norm, normed)
        for stage in (stage for stage in self._stages.values() if stage.added_to):
            scaled = self.bases.get(stage.name, Basis()).scale
            self._fold(stage, basis)
            self.bases[stage.name] = basis if scaled is None else replace(basis, scale=basis.scale * scaled)

    def _norms(self, statistics: Statistics) -> None:
        """Even out each norm's output through its gain, which works even where the stream cannot be rotated."""
        for norm in self._stages.stream_norms:
            readers = np.concatenate([self.weights[name] for name in self._matrices(norm)], axis=1)
            scale = channel_scale(statistics[norm.name].rms, readers)
            self.weights[norm.weights[0].name] = self.weights[norm.weights[0].name] * scale
            self._fold(norm, Basis(scale=scale))

    def _at_run_time(self, space: Space, basis: Basis) -> None:
        """Give the basis's offset, scale and rotation to the ops of the graph that apply them."""
        done = self.bases.get(self._stages.original(space).name, Basis())
        for stage in self._stages.space(space):
            if stage.applies == "rotation":
                done = replace(self._mix(stage, basis), offset=done.offset, scale=done.scale)
            elif stage.applies:
                part = self.weights[stage.weights[0].name] = getattr(basis, stage.applies)
                before = getattr(done, stage.applies)
                done = replace(done, **{stage.applies: part if before is None else part * before})
            if stage.copy_of:
                self.bases[stage.name] = done

    def _mix(self, stage: Stage, mixing: Basis) -> Basis:
        self.weights[stage.weights[0].name] = dense(mixing, stage.weights[0].shape[0])
        return mixing

    def _fold(self, stage: Stage, basis: Basis) -> None:
        """Put the basis into the matrix that makes the stage, if one does, and take it out in those that read it."""
        self.bases[stage.name] = basis
        for weight in stage.weights if stage.matrix else ():
            self._into(weight.name, basis)
        for name in self._matrices(stage):
            self.weights[name] = read_through(basis, self.weights[name])

    def _into(self, matrix: str, basis: Basis) -> None:
        self.weights[matrix] = basis.to_graph(self.weights[matrix])
        if matrix in self.outputs:
            self.outputs[matrix] = read_through(basis, read_through(basis, self.outputs[matrix]).T)

    def _reader(self, space: Space) -> Array:
        return self.weights[self._matrices(self._stages.space(space)[-1])[0]]

    def _matrices(self, read: Stage) -> list[str]:
        readers = self._stages.readers(read.name)
        return [weight.name for stage in readers for weight in stage.weights if weight.role == "matrix"]
