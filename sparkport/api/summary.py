"""What the functions that make a bundle return."""

from pathlib import Path
from typing import Any, Literal

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Binary, Settings
from sparkport.runtime.schema import Record


class SliceSummary(Record):
    name: str
    snr_db: float | None
    where: Literal["cpu"] = "cpu"


class CalibrationSummary(Record):
    source: str
    tokens: int
    quick: bool
    notes: tuple[str, ...]


class Made(Settings):
    """A summary of what was built. `bundle` is null for a single ONNX file; `kl` and `raised` are set by --max-kl."""

    bundle: Path | None = None
    model: str
    random_weights: bool
    files: dict[str, int]
    kv_bytes: dict[str, int]
    decode_graphs: tuple[str, ...] = ()
    bits_per_weight: float | None = None
    slices: list[SliceSummary] = []
    calibration: CalibrationSummary | None = None
    binaries: tuple[Binary, ...] = ()
    kl: float | None = None
    raised: tuple[str, ...] | None = None


def summarise(bundle: Bundle, **budget: Any) -> Made:
    manifest = bundle.manifest
    formats = [f for part in manifest.slices for name, f in part.quantised_weights.items() if name.startswith("layer")]
    bits = round(8 * sum(f.bytes for f in formats) / sum(f.elements for f in formats), 3) if formats else None
    calibration = manifest.calibration
    return Made(
        **bundle.settings.model_dump(),
        bundle=bundle.folder,
        model=manifest.source.name,
        random_weights=manifest.source.random,
        files={name: record.bytes for name, record in manifest.files.items()},
        kv_bytes=bundle.geometry.kv_bytes(bundle.settings.layer_range),
        decode_graphs=manifest.decode_graphs,
        bits_per_weight=bits,
        slices=[SliceSummary(name=part.name, snr_db=part.snr_db) for part in manifest.slices],
        calibration=CalibrationSummary(**calibration.model_dump(exclude={"passages"})) if calibration else None,
        binaries=manifest.binaries,
        **budget,
    )
