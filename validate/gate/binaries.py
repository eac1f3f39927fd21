"""What the gate knows of each context binary that ships: it was run, only inspected, or neither."""

from collections.abc import Sequence

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.npu.chips import find_chip
from sparkport.runtime.npu.inspection import Inspection
from sparkport.validate.gate.record import BinaryRow, Check, Evidence

_WEAKEST_FIRST: tuple[Evidence, ...] = ("neither", "inspected", "run")
_DEPTHS = {
    "compared": "byte for byte what the graphs compile to",
    "described": "with the right chip, graphs and ports",
    "unread": "with the right loaders",
}


def check_binaries(inspections: Sequence[Inspection]) -> Check:
    problems = [f"{problem}." for found in inspections for problem in found.problems]
    check = Check.of("binaries", problems, " ".join(_by_chip(inspections)))
    return check if check.passed else check.replace(detail=f"{check.detail} Run sparkport compile again.")


def binary_rows(bundle: Bundle, backend: Backend | None, inspections: Sequence[Inspection]) -> list[BinaryRow]:
    """`backend` has run every graph by now."""
    graphs = {graph.path.name: graph for part in bundle.manifest.slices for graph in bundle.graphs(part)}
    chip, rows = backend and backend.device.soc and find_chip(backend.device.soc).key, []
    for binary, found in zip(bundle.manifest.binaries, inspections, strict=True):
        ran = backend and chip == binary.soc and all(backend.ran_shipped(graphs[name]) for name in binary.graphs)
        looked = found.depth != "unread" or bool(found.problems)
        evidence: Evidence = "run" if ran else "inspected" if looked else "neither"
        rows.append(BinaryRow(**found.model_dump(), evidence=evidence))
    return rows


def weakest(rows: Sequence[BinaryRow]) -> Evidence:
    return min((row.evidence for row in rows), key=_WEAKEST_FIRST.index, default="none")


def unchecked_binaries(rows: Sequence[BinaryRow]) -> list[str]:
    lines = []
    for row in rows:
        if row.evidence != "run":
            lines.append(f"Running the binaries for {row.soc}: gate on a device with that chip.")
        if row.evidence != "run" and row.limit:
            unseen = "weights" if row.depth == "described" else "chip, ports and weights"
            lines.append(f"The {unseen} inside the binaries for {row.soc}: {row.limit}.")
    return list(dict.fromkeys(lines))


def _by_chip(inspections: Sequence[Inspection]) -> list[str]:
    kinds = [(found.soc, found.depth) for found in inspections]
    return [f"{kinds.count((soc, depth))} for {soc}, {_DEPTHS[depth]}." for soc, depth in dict.fromkeys(kinds)]
