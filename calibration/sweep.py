"""Take all samples through one layer, rounding each matrix when its inputs are known, and noting the ranges.

Two streams of activations wait in the spool: "rounded", through the weights as they will be stored, and, for
`fit_outputs`, "exact", through the float weights. Each matrix is then fitted to lead from the first to the second.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from sparkport.calibration.data.samples import Samples
from sparkport.calibration.data.spool import Spool
from sparkport.calibration.methods.first_token import RowWeights
from sparkport.calibration.methods.hessian import Hessian, input_hessian
from sparkport.calibration.methods.rebase import Rebased
from sparkport.calibration.qdq.ranges import Ranges, is_observed
from sparkport.calibration.segments import Group, Segment, matrix_groups
from sparkport.export.builder import stage_of
from sparkport.export.description import DescribedGraph
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.signature import Port

Round = Callable[[str, Array, Hessian | None], Array]
"""Rounds and stores the named matrix, and returns the values that it then has."""


class Sweep:
    def __init__(self, graph: DescribedGraph, layer: int, rebased: Rebased, samples: Samples, spool: Spool) -> None:
        self._graph, self._signature, self._samples, self._spool = graph, graph.signature, samples, spool
        self._bases, self._prefix = rebased.bases, f"layer{layer}."
        self._weights = {"exact": rebased.weights, "rounded": dict(rebased.weights)}

    def run(self, methods: Collection[str], ranges: Ranges, round_matrix: Round) -> None:
        """Read each stream's ("x", sample), and leave the layer's output there."""
        nodes, stages, groups = list(self._graph), self._graph.stages, matrix_groups(self._graph)
        cuts = [0, *(group.position for group in groups), len(nodes)]
        pieces = [nodes[start:stop] for start, stop in pairwise(cuts)]
        fitting = "fit_outputs" in methods
        cut_out = partial(Segment, self._graph, approximate=self._samples.many)
        exact = map(cut_out, pieces)
        if fitting:
            self._drain("exact", next(exact))
        for piece, group in zip(pieces, [*groups, None], strict=True):
            segment = cut_out(piece, partial(is_observed, stages))
            if fitting and group:
                self._drain("exact", next(exact))  # a step ahead, since the fit aims at its result
            hessian = input_hessian(methods) if group else None
            weigh = RowWeights() if "first_token" in methods else None
            for sample, tensors in self._advance("rounded", segment):
                opening = self._samples.opening_rows(sample)
                for value in segment.taps:
                    ranges.observe_stage(stages[stage_of(value)], str(value.name), tensors[str(value.name)], opening)
                if group is groups[0]:
                    self._observe_inputs(sample, ranges)
                if hessian and group:
                    self._accumulate(hessian, group, sample, tensors[group.input][0], weigh, fitting)
            for name in group.weights if group else ():
                self._weights["rounded"][name] = round_matrix(name, self._weights["exact"][name], hessian)

    def _advance(self, stream: str, segment: Segment) -> Iterator[tuple[int, Tensors]]:
        for sample in self._samples.fitted:
            tensors = segment.run(partial(self._find, stream, sample))
            for name in segment.live:
                if (port := self._signature.outputs.get(name)) is None or port.role != "new":
                    self._spool[self._key(stream, name, sample)] = tensors[name]
                elif stream == "rounded":
                    self._samples.take(sample, port, tensors[name])
            yield sample, tensors

    def _drain(self, stream: str, segment: Segment) -> None:
        for _ in self._advance(stream, segment):
            pass

    def _find(self, stream: str, sample: int, name: str) -> Array:
        if name in self._weights[stream]:
            return self._weights[stream][name]
        port = self._signature.inputs.get(name)
        return (
            self._spool[self._key(stream, name, sample)]
            if not port or port.role == "stream"
            else self._feed(sample, port)
        )

    def _key(self, stream: str, name: str, sample: int) -> tuple[object, ...]:
        """Return a tensor's key in the spool. All layers share their keys, so that each writes over the one before."""
        return stream, "x" if name == "hidden" else name.removeprefix(self._prefix), sample

    def _feed(self, sample: int, port: Port) -> Array:
        values = self._samples.feed(sample, port)
        return self._bases.get(port.stage, Basis()).to_graph(values) if port.role == "cache" else values

    def _observe_inputs(self, sample: int, ranges: Ranges) -> None:
        for port in self._signature.ports("cache", "shared", "side") + self._signature.ports("state", tensor="conv"):
            values = self._feed(sample, port)
            ranges.observe(
                port.stage, values[:, :, self._samples.cached(sample, port)] if port.role == "cache" else values
            )

    def _accumulate(
        self, hessian: Hessian, group: Group, sample: int, inputs: Array, weigh: RowWeights | None, fitting: bool
    ) -> None:
        """Add a sample's `inputs` and what they should lead to, each row multiplied by its weight."""

        def spooled(stream: str, name: str) -> Array:
            return self._spool[self._key(stream, name, sample)][0]

        after = spooled("exact", group.residual[1]) if fitting and group.residual else None
        rows = weigh(inputs, after) if weigh else np.float32(1)
        if group.residual and after is not None:
            # Aiming at the sum lets this matrix also take back some of the error already in the stream.
            hessian.add_with_outputs(inputs * rows, (after - spooled("rounded", group.residual[0])) * rows)
        elif fitting:
            hessian.add_with_exact(inputs * rows, spooled("exact", group.input) * rows)
        else:
            hessian.add(inputs * rows)
