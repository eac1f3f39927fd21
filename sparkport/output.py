"""Results on standard output: lines for a person, or one JSON object."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

if TYPE_CHECKING:
    from runtime.bundle import Bundle


def as_json(result: Any) -> str:
    return to_json(result, indent=2, inf_nan_mode="null").decode()


def show(result: Any, lines: Iterable[str], json: bool) -> None:
    print(as_json(result) if json else "\n".join(lines))


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def kv_line(kv_bytes: dict[str, int]) -> str:
    return "KV bytes at 2 an element: " + ", ".join(f"{name} {count:,}" for name, count in kv_bytes.items())


def show_bundle(bundle: "Bundle", json: bool, **more: Any) -> None:
    manifest, settings = bundle.manifest, bundle.settings
    formats = [f for part in manifest.slices for name, f in part.quantised_weights.items() if name.startswith("layer")]
    bits = round(8 * sum(f.bytes for f in formats) / sum(f.elements for f in formats), 3) if formats else None
    result = {
        "bundle": bundle.folder,
        "model": manifest.source.name,
        "random_weights": manifest.source.random,
        **settings.model_dump(),
        "decode_graphs": manifest.decode_graphs,
        "files": {name: record.bytes for name, record in manifest.files.items()},
        "kv_bytes": bundle.geometry.kv_bytes(settings.layer_range),
        "bits_per_weight": bits,
        "slices": [{"name": part.name, "snr_db": part.snr_db, "where": "cpu"} for part in manifest.slices],
        "calibration": manifest.calibration and manifest.calibration.model_dump(exclude={"passages"}),
        **more,
    }
    start, stop = settings.layers
    lines = [
        f"Wrote {bundle.folder} ({size(sum(result['files'].values()))})",
        f"{manifest.source.name}{' (random weights)' * manifest.source.random}, layers {start}:{stop}"
        f"{' and the head' * settings.head}, {settings.recipe}, context {settings.context}",
    ]
    for part in manifest.slices:
        line = f"  {', '.join(graph.file for graph in part.graphs.values())}"
        line += f" + {size(manifest.files[part.weights].bytes)} of weights"
        if manifest.calibration:
            held = (
                "no samples to spare for an SNR" if part.snr_db is None else f"held-out SNR {part.snr_db:.1f} dB on cpu"
            )
            line += f": {held}"
        lines.append(line)
    if calibration := manifest.calibration:
        methods = ", ".join(settings.methods) or "none"
        lines.append(f"Calibrated on {calibration.tokens} tokens ({calibration.source}); methods: {methods}")
        lines += [*calibration.notes, f"{bits:.2f} bits a layer weight, {settings.kv_bits}-bit KV cache"]
    for soc in dict.fromkeys(binary.soc for binary in manifest.binaries):
        binaries = [binary for binary in manifest.binaries if binary.soc == soc]
        total = size(sum(manifest.files[binary.file].bytes for binary in binaries))
        lines.append(f"{len(binaries)} context binaries for {soc} ({total}), QNN {binaries[0].qnn_version}")
    if "raised" in more:
        lines.append(f"Held-out KL {more['kl']:.5f} on cpu. Raised to 8 bits: {', '.join(more['raised']) or 'nothing'}")
    show(result, [*lines, kv_line(result["kv_bytes"])], json)
