"""Inspect each context binary that ships, and say whether it was run, only inspected, or neither."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from sparkport.export.genai.package import runs_binaries
from sparkport.runtime.bundle.manifest import Binary
from sparkport.runtime.npu.chips import find_chip
from sparkport.runtime.npu.inspection import Inspection, inspect_binaries, inspect_binary
from sparkport.runtime.progress import track
from sparkport.validate.gate.genai.running import write_slices
from sparkport.validate.gate.record import BinaryRow, Check, Evidence, Findings
from sparkport.validate.gate.subjects import BundleSubject, PackageSubject, Subject

_WEAKEST_FIRST: tuple[Evidence, ...] = ("neither", "inspected", "run")
_DEPTHS = {
    "compared": "byte for byte what the graphs compile to",
    "described": "whose hashes, chip and ports match their loaders",
    "unread": "whose loaders name the right graphs",
}


def check_bundle(subject: BundleSubject) -> Findings:
    return _findings(inspect_binaries(subject.bundle) if subject.whole_gate else (), "compile")


def check_package(subject: PackageSubject) -> Findings:
    record, loaders, inspections = subject.record, subject.loaders, []
    if record.soc is None:
        return
    with tempfile.TemporaryDirectory(prefix="sparkport-") as scratch:
        graphs = write_slices(record, subject.bundle, Path(scratch)) if subject.bundle else None
        order, chip = list(dict.fromkeys([*(graphs or ()), *loaders])), find_chip(record.soc)
        if bare := [name for name in order if name not in loaders or loaders[name].binary not in record.files]:
            yield Check(
                name="binaries", passed=False, detail=f"{bare[0]} does not load any of the package's context binaries."
            )
            return
        for file in track(sorted({loader.binary for loader in loaders.values()}), "Inspecting binaries"):
            held = {name: name for name in order if loaders[name].binary == file}
            binary = Binary(
                soc=chip.key,
                qnn_version=str(record.qnn_version),
                file=file,
                shared=len(held) > 1,
                vtcm_mb=chip.vtcm_mb,
                graphs=held,
            )
            inspections.append(inspect_binary(subject.folder, binary, record.files, graphs))
    yield from _findings(inspections, "package")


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
        counts = (
            f"{kinds.count((soc, depth))} {'binary' if kinds.count((soc, depth)) == 1 else 'binaries'} for {soc}, "
            f"{_DEPTHS[depth]}."
            for soc, depth in dict.fromkeys(kinds)
        )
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
