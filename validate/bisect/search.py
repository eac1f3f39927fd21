"""Search from slice to layer to stage, under teacher forcing."""

from pathlib import Path

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.bundle.signature import input_stage
from sparkport.runtime.progress import note, track
from sparkport.validate.bisect import advice
from sparkport.validate.bisect.findings import Bisection, Errors, Fault, LayerRow, SliceRow, StageRow
from sparkport.validate.bisect.layer import LayerComparison, Sides
from sparkport.validate.bisect.limits import AGREED_DB, limit_db
from sparkport.validate.bisect.measure import errors, range_use, shown, snr, worse
from sparkport.validate.bisect.repro import save_repro
from sparkport.validate.result import Result
from sparkport.validate.stages.graph_rung import GraphRung
from sparkport.validate.stages.ladder import Ladder
from sparkport.validate.stages.rungs import Rung, output_stage
from sparkport.validate.stages.trace import last_rows, with_copies


def find_fault(
    ladder: Ladder, backend: str, against: str, *, narrow: bool = False, bf16: bool = False, save: Path | None = None
) -> Bisection:
    """Compare `backend` with `against`, which is nearer the reference. `narrow` skips the inside of what agrees."""
    subject, other = ladder.graph_rung(backend), ladder.rung(against)
    twin = None if subject.device.where == "cpu" else ladder.graph_rung("cpu")
    search = _Search(ladder, Sides(subject, other, twin), ladder.rung("bf16") if bf16 else None, narrow, save)
    slices = [search.slice(part) for part in subject.bundle.manifest.slices]
    return Bisection(
        **Result.origin(subject.bundle, subject.device),
        bundle_sha256=ladder.bundle.sha256,
        against=other.device,
        tokens=len(ladder.tokens),
        first_bad_stage=search.fault.stage if search.fault else None,
        fault=search.fault,
        unconfirmed=search.unconfirmed,
        entry=search.entry,
        slices=slices,
        layers=search.layers,
        saved=str(save) if search.saved else None,
    )


class _Search:
    def __init__(self, ladder: Ladder, sides: Sides, bf16: Rung | None, narrow: bool, save: Path | None) -> None:
        self._sides, self._subject, self._bf16, self._narrow, self._save = sides, sides.subject, bf16, narrow, save
        self._spec, self._rows = ladder.bundle.spec, len(ladder.tokens) - sides.subject.origin
        self.fault: Fault | None = None
        self.unconfirmed: list[str] = []
        self.layers: list[LayerRow] = []
        self.saved = False
        # The input of the next slice, as each side has computed it.
        self._theirs, self._ours = ladder.entry(sides.other), ladder.entry(sides.subject)
        self._rounded = ladder.entry(bf16) if bf16 else self._theirs
        self.entry = self._entry_row()

    def slice(self, part: Slice) -> SliceRow:
        note(f"Comparing {part.name}")
        layers, x = [*part.layer_range, *[self._spec.layers] * part.head], self._ours
        own, self._ours = self._subject.run_slice(part, [self._theirs[-self._rows :], x])
        theirs, rounded = self._theirs, self._rounded
        self._theirs = self._sides.other.through(part, theirs)
        self._rounded = self._bf16.through(part, rounded) if self._bf16 else rounded
        expected = self._theirs[-self._rows :]
        accumulated = shown(snr(expected, self._ours))
        row = SliceRow(name=part.name, accumulated_db=accumulated, **errors(self._subject, expected, own))
        for layer in track(layers, f"Layers of {part.name}"):
            if self._passes_by(row):
                return row
            x, theirs, rounded = self._layer(layer, x, theirs, rounded)
        if not self.fault and self._sides.twin and worse(self._subject, row.graph, expected, self._ours, x):
            what = f"Slice {part.name} is wrong in its {row.graph} graph, but only as a whole."
            stage = output_stage(layers[-1], self._spec.layers)
            self.fault = Fault(stage=stage, layer=None, graph=row.graph, what=what, advice=advice.WHOLE_SLICE)
        return row

    def _layer(self, layer: int, ours: Array, theirs: Array, rounded: Array) -> tuple[Array, Array, Array]:
        """Compare one layer, and return its output on each side."""
        last, x = output_stage(layer, self._spec.layers), theirs[-self._rows :]
        trace = self._sides.other.trace(layer, theirs)
        bf16 = self._bf16.trace(layer, rounded) if self._bf16 else {}
        baseline = with_copies(self._subject.codec(layer).stages, last_rows(trace, self._rows))
        own, result = self._subject.run_layer(layer, [x, ours])
        row = LayerRow(
            name="head" if layer == self._spec.layers else f"layer{layer}",
            accumulated_db=shown(snr(baseline[last], result)),
            **errors(self._subject, baseline[last], own),
        )
        if not self._passes_by(row):
            comparison = LayerComparison(self._sides, layer, x, baseline, ours)
            row = row.replace(stages=comparison.rows(last_rows(bf16, self._rows)))
            if self.fault is None:
                self.fault = fault = comparison.fault(row, own)
                self.unconfirmed += comparison.unconfirmed
                if fault and self._save:
                    limit = next(stage.limit_db for stage in row.stages if stage.stage == fault.stage)
                    self.saved = save_repro(self._save, self._subject, layer, x, baseline, fault, limit)
        self.layers.append(row)
        return result, trace[last], bf16.get(last, rounded)

    def _entry_row(self) -> StageRow:
        subject, other, bundle = self._subject, self._sides.other, self._subject.bundle
        layer, part = bundle.settings.layers[0], bundle.manifest.slices[0]
        stage = input_stage(layer)
        found = bundle.to_checkpoint(part, stage, bundle.to_graph(part, stage, self._ours))
        expected = found if isinstance(other, GraphRung) and other.bundle is bundle else self._theirs[-self._rows :]
        row = StageRow(
            stage=stage,
            limit_db=limit_db(subject, other, layer, stage, {}),
            accumulated_db=shown(snr(expected, found)),
            **errors(subject, expected, found),
            **range_use(subject.codec(layer), stage, {stage: expected}),
        )
        if row.bad:
            todo = advice.advise_on_graph(row, expected, found)
            self.fault = Fault(stage=stage, layer=None, graph=row.graph, what=advice.describe(row), advice=todo)
        return row

    def _passes_by(self, row: Errors) -> bool:
        return self._narrow and (self.fault is not None or row.reaches(AGREED_DB))
