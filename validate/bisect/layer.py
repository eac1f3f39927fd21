"""Compare every stage of one layer, and decide which is at fault."""

from dataclasses import dataclass
from functools import cached_property

from sparkport.runtime.bundle.encoding import Array
from sparkport.validate.bisect import advice
from sparkport.validate.bisect.findings import Fault, LayerRow, StageRow
from sparkport.validate.bisect.limits import AGREED_DB, ALIKE_DB, limit_db
from sparkport.validate.bisect.measure import errors, graph_rows, graph_snr, range_use, shown, snr, without_ties, worse
from sparkport.validate.stages.graph_rung import GraphRung
from sparkport.validate.stages.rungs import Rung, output_stage
from sparkport.validate.stages.trace import Trace


@dataclass(frozen=True)
class Sides:
    subject: GraphRung
    other: Rung
    twin: GraphRung | None
    """The subject's graphs on the CPU, where the subject is not. It may be the other side itself."""


@dataclass(frozen=True)
class _Pair:
    """Two runs of each stage on the same inputs."""

    by: Rung
    expected: Trace
    found: Trace


class LayerComparison:
    """The stages of one layer on both sides.

    `x` and `baseline` are the other side's input and stages. `ours` is the input that the subject has computed.
    """

    def __init__(self, sides: Sides, layer: int, x: Array, baseline: Trace, ours: Array) -> None:
        self._sides, self._subject, self._layer, self._x, self._baseline = sides, sides.subject, layer, x, baseline
        self._accumulated = sides.subject.trace(layer, ours)
        self._pairs: list[_Pair] = []
        if sides.twin is not sides.other:
            self._pairs.append(_Pair(sides.other, baseline, sides.subject.isolate(layer, x, baseline)))
        if sides.twin:
            # A compiler may get an op wrong only among its neighbours, so it is the CPU's stages that are cut apart.
            self._pairs.append(_Pair(sides.twin, sides.twin.isolate(layer, ours, self._accumulated), self._accumulated))
        self.unconfirmed: list[str] = []

    def rows(self, bf16: Trace) -> list[StageRow]:
        return [
            row.replace(bf16_db=shown(snr(self._baseline[row.stage], bf16[row.stage]))) if row.stage in bf16 else row
            for row, _ in self._measured
        ]

    def fault(self, plain: LayerRow, untapped: Array) -> Fault | None:
        """Return the layer's first fault.

        Taps change what a compiler fuses, so the `untapped` output must show it too.
        """
        spec, subject = self._subject.bundle.spec, self._subject
        index, last = self._layer if self._layer < spec.layers else None, output_stage(self._layer, spec.layers)
        for row, pair in self._measured:
            if row.bad and self._confirmed(row, last, untapped):
                todo = self._advice(row, pair)
                return Fault(stage=row.stage, layer=index, graph=row.graph, what=advice.describe(row), advice=todo)
            if row.bad:
                self.unconfirmed.append(row.stage)
        if self._sides.twin is None or plain.reaches(AGREED_DB):
            return None
        if worse(subject, plain.graph, self._baseline[last], untapped, self._tapped[last]):
            what = (
                f"{plain.name} is wrong in the {plain.graph} graph, but only when its inner stages are not made "
                "outputs."
            )
            return Fault(stage=last, layer=index, graph=plain.graph, what=what, advice=advice.WHOLE_LAYER)
        return None

    @cached_property
    def _measured(self) -> list[tuple[StageRow, _Pair]]:
        stages = [stage for stage in self._accumulated if stage in self._baseline]
        return [min(((self._row(s, pair), pair) for pair in self._pairs), key=lambda x: x[0].margin) for s in stages]

    @cached_property
    def _tapped(self) -> Trace:
        return self._subject.trace(self._layer, self._x)

    def _row(self, stage: str, pair: _Pair) -> StageRow:
        subject, layer = self._subject, self._layer
        found, ties = without_ties(subject.codec(layer), stage, self._baseline, pair.expected[stage], pair.found[stage])
        return StageRow(
            near_ties=ties,
            stage=stage,
            limit_db=limit_db(subject, pair.by, layer, stage, self._baseline),
            accumulated_db=shown(snr(self._baseline[stage], self._accumulated[stage])),
            **errors(subject, pair.expected[stage], found),
            **range_use(subject.codec(layer), stage, self._baseline),
        )

    def _confirmed(self, row: StageRow, last: str, untapped: Array) -> bool:
        subject, twin, graph = self._subject, self._sides.twin, row.graph
        if twin is None:
            return True
        if graph_snr(subject, graph, self._baseline[row.stage], self._tapped[row.stage]) >= row.limit_db + ALIKE_DB:
            return False
        if not self._on_backend(row):
            return True
        [expected] = twin.run_layer(self._layer, [self._x])
        spoilt = graph_snr(subject, graph, expected, untapped) < AGREED_DB
        return spoilt and not worse(subject, graph, expected, self._tapped[last], untapped)

    def _on_backend(self, row: StageRow) -> bool:
        """Return whether the same graph does better on the CPU."""
        return self._sides.twin is not None and self._row(row.stage, self._pairs[-1]).bad

    def _advice(self, row: StageRow, pair: _Pair) -> str:
        if self._on_backend(row):
            return advice.advise_on_backend(row, self._subject, self._layer)
        values = (graph_rows(self._subject, row.graph, trace[row.stage]) for trace in (pair.expected, pair.found))
        return advice.advise_on_scores(row, self._subject, self._layer) or advice.advise_on_graph(row, *values)
