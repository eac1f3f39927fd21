"""Inspect each context binary that ships, and say whether it was run, only inspected, or neither."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sparkport.export.genai.record import CONFIG
from sparkport.runtime.backends.qnn import QnnBackend, qnn_installed
from sparkport.runtime.errors import BackendError
from sparkport.runtime.npu.chips import Chip, find_chip
from sparkport.runtime.npu.inspection import Inspection, inspect_binaries
from sparkport.runtime.npu.loaders import Ports, read_loader
from sparkport.validate.gate.genai.running import runs_binaries
from sparkport.validate.gate.record import BinaryRow, Check, Evidence, Findings
from sparkport.validate.gate.subjects import BundleSubject, PackageSubject, Subject

_WEAKEST_FIRST: tuple[Evidence, ...] = ("neither", "inspected", "run")
_DEPTHS = {
    "compared": "byte for byte what the graphs compile to",
    "described": "with the right chip, graphs and ports",
    "unread": "with the right loaders",
}


def check_bundle(subject: BundleSubject) -> Findings:
    return _findings(inspect_binaries(subject.bundle), "compile")


def check_package(subject: PackageSubject) -> Findings:
    if (soc := subject.record.soc) is None:
        return
    found = Inspection(file="*_qnn.bin", soc=soc, depth="unread", limit="QNN is not installed")
    if qnn_installed():
        [stages] = json.loads((subject.folder / CONFIG).read_bytes())["model"]["decoder"]["pipeline"]
        on_npu = [stage for stage in stages.values() if "provider_options" in stage["session_options"]]
        try:
            with QnnBackend(compile_only=True) as qnn:
                problems = [x for stage in on_npu for x in _problems(subject.folder, stage, find_chip(soc), qnn)]
        except BackendError as error:
            problems = [str(error)]
        found = found.replace(depth="described", limit=None, problems=tuple(x.rstrip(".") for x in problems))
    yield from _findings([found], "package")


def binary_rows(subject: Subject, inspections: Sequence[Inspection], checks: Sequence[Check]) -> list[BinaryRow]:
    finished, rows = any(check.name in ("graphs", "logits") for check in checks), []
    for found in inspections:
        looked = found.depth != "unread" or bool(found.problems)
        evidence: Evidence = "run" if finished and _ran(subject, found) else "inspected" if looked else "neither"
        rows.append(BinaryRow(**found.model_dump(), evidence=evidence))
    return rows


def weakest(subject: Subject, rows: Sequence[BinaryRow]) -> Evidence | None:
    if not isinstance(subject, BundleSubject | PackageSubject):
        return None
    ships = subject.bundle.manifest.binaries if isinstance(subject, BundleSubject) else subject.record.soc
    return min((row.evidence for row in rows), key=_WEAKEST_FIRST.index, default="neither" if ships else "none")


def unchecked_binaries(rows: Sequence[BinaryRow]) -> list[str]:
    lines = []
    for row in rows:
        if row.evidence != "run":
            lines.append(f"Running the binaries for {row.soc}: gate on a device with that chip.")
        if row.evidence != "run" and row.limit:
            unseen = "weights" if row.depth == "described" else "chip, ports and weights"
            lines.append(f"The {unseen} inside the binaries for {row.soc}: {row.limit}.")
    return list(dict.fromkeys(lines))


def _findings(inspections: Sequence[Inspection], command: str) -> Findings:
    yield from inspections
    if kinds := [(found.soc, found.depth) for found in inspections]:
        counts = (f"{kinds.count((soc, depth))} for {soc}, {_DEPTHS[depth]}." for soc, depth in dict.fromkeys(kinds))
        check = Check.of("binaries", [f"{x}." for found in inspections for x in found.problems], " ".join(counts))
        yield check if check.passed else check.replace(detail=f"{check.detail} Run sparkport {command} again.")


def _ran(subject: Subject, found: Inspection) -> bool:
    if isinstance(subject, PackageSubject):
        return runs_binaries(subject.record, subject.backend.device)
    assert isinstance(subject, BundleSubject)
    bundle, backend = subject.bundle, subject.backend
    names = {name for binary in bundle.manifest.binaries if binary.file == found.file for name in binary.graphs}
    graphs = (graph for part in bundle.manifest.slices for graph in bundle.graphs(part) if graph.path.name in names)
    on_its_chip = backend.device.soc is not None and find_chip(backend.device.soc).key == found.soc
    return on_its_chip and all(map(backend.ran_shipped, graphs))


def _problems(folder: Path, stage: dict[str, Any], chip: Chip, qnn: QnnBackend) -> Iterator[str]:
    file = stage["filename"]
    if (loader := read_loader(folder / file)) is None:
        yield f"{file} does not load a graph from a context binary."
        return
    if any({port.name for port in getattr(loader.ports, side)} != set(stage[side]) for side in ("inputs", "outputs")):
        yield f"{file} does not have the ports that {CONFIG} binds."
    if (found := qnn.describe(folder / loader.binary)) is None:
        yield f"This QNN cannot say what {loader.binary} holds. Gate with the one that compiled it."
    elif found.soc_model != chip.soc_model:
        yield f"{loader.binary} is for the chip with id {found.soc_model}, not for the {chip.name}."
    elif (loader.name, loader.used) not in {
        (g.name, Ports(frozenset(g.inputs), frozenset(g.outputs))) for g in found.graphs
    }:
        yield f"{loader.binary} does not hold the graph that {file} loads."
