"""What a bundle or a package is, how it was made, and whether it was gated. Nothing is run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from sparkport.api.arguments import File, path, public
from sparkport.api.summary import CalibrationSummary, summarise
from sparkport.export.genai.record import RECORD, PackageRecord, is_package, read_record
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import FileRecord, Provenance, Settings
from sparkport.runtime.files import file_sha256
from sparkport.runtime.npu.chips import EMULATED_CHIP, find_chip
from sparkport.runtime.npu.estimate import read_estimate
from sparkport.runtime.npu.memory import NpuMemory, npu_memory
from sparkport.runtime.schema import Record
from sparkport.validate.gate.verdict import Verdict, read_verdict
from sparkport.validate.report.sizes import disk_sizes, package_sizes


class Info(Record):
    """The facts that `info` reports.

    `sizes` are bytes by kind of file, and `chips` gives the QNN version that compiled for each chip. `npu_memory` is an
    estimate for each of those chips, or else for the emulator's. `decode_cycles` is there once `estimate` has run.
    `bundle_verdict` is the gate's result for the bundle that a package was made from.
    """

    format_version: int = 1
    kind: Literal["bundle", "bundle package", "genai package"]
    folder: Path
    sha256: str
    source: Provenance
    settings: Settings
    calibration: CalibrationSummary | None
    bits_per_weight: float | None = None
    bytes: int
    sizes: dict[str, int]
    chips: dict[str, str | None]
    npu_memory: list[NpuMemory]
    decode_cycles: int | None = None
    verdict: Verdict
    bundle_verdict: str | None = None


@public
def info(folder: File) -> Info:
    """Return a bundle's or a package's source, settings, calibration, sizes, chips, NPU memory and gate verdict."""
    folder = path(folder).resolve()
    if not is_package(folder):
        return _of_bundle(Bundle(folder))
    record = read_record(folder)
    found = _of_genai_package(folder, record) if record.kind == "genai" else _of_bundle(Bundle(folder))
    return found.replace(
        kind=f"{record.kind} package",
        npu_memory=found.npu_memory if record.soc else [],
        bundle_verdict=record.bundle_verdict and record.bundle_verdict.summary,
    )


def _of_bundle(bundle: Bundle) -> Info:
    made, estimate = summarise(bundle), read_estimate(bundle)
    chips: dict[str, str | None] = {binary.soc: binary.qnn_version for binary in made.binaries}
    return Info(
        kind="bundle",
        folder=bundle.folder,
        sha256=bundle.sha256,
        source=bundle.manifest.source,
        settings=bundle.settings,
        calibration=made.calibration,
        bits_per_weight=made.bits_per_weight,
        bytes=sum(made.files.values()),
        sizes=disk_sizes(bundle),
        chips=chips,
        npu_memory=[npu_memory(bundle, find_chip(soc)) for soc in chips or [EMULATED_CHIP.key]],
        decode_cycles=estimate.decode_cycles_per_token if estimate else None,
        verdict=_verdict(bundle.folder, bundle.sha256, bundle.manifest.files),
    )


def _of_genai_package(folder: Path, record: PackageRecord) -> Info:
    sha256, sizes = file_sha256(folder / RECORD), package_sizes(record.files)
    calibration = record.calibration.model_dump(exclude={"passages"}) if record.calibration else None
    return Info(
        kind="genai package",
        folder=folder,
        sha256=sha256,
        source=record.source,
        settings=record.shipped_settings,
        calibration=CalibrationSummary(**calibration) if calibration else None,
        bytes=sum(sizes.values()),
        sizes=sizes,
        chips={record.soc: record.qnn_version} if record.soc else {},
        npu_memory=[record.npu_memory] if record.npu_memory else [],
        verdict=_verdict(folder, sha256, record.files),
    )


def _verdict(folder: Path, sha256: str, files: Mapping[str, FileRecord]) -> Verdict:
    """Return the gate's verdict, unless a file has changed since.

    Hashing is slow, so an ungated folder is spared it.
    """
    verdict = read_verdict(folder, sha256)
    for name, file in files.items() if verdict.status in ("passed", "failed") else ():
        if not (folder / name).is_file() or file_sha256(folder / name) != file.sha256:
            return Verdict(
                status="out of date", reason=f"{name} has changed since it was gated. Copy or make it again."
            )
    return verdict
