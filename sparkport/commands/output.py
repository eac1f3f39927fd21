"""Results on standard output: lines for a person, or one JSON object."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from typer import Exit

from sparkport.runtime.progress import note
from sparkport.runtime.terminal import printable

if TYPE_CHECKING:
    from pydantic import BaseModel

    from sparkport.api.summary import Made


def show(result: "BaseModel", lines: Iterable[str], json: bool) -> None:
    print(result.model_dump_json(indent=2) if json else printable("\n".join(lines)))


def fail_with(failure: str | None) -> None:
    if failure:
        note(f"Failed: {failure}.")
        raise Exit(1)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def kv_line(kv_bytes: dict[str, int]) -> str:
    if not kv_bytes["saved"]:  # no layer has a window shorter than the context
        return f"KV bytes at 2 an element: {kv_bytes['hybrid']:,}"
    return "KV bytes at 2 an element: " + ", ".join(f"{name} {count:,}" for name, count in kv_bytes.items())


def show_made(made: "Made", json: bool) -> None:
    if made.bundle is None:
        lines = [f"Wrote {file} ({size(count)})" for file, count in made.files.items()]
        return show(made, [*lines, kv_line(made.kv_bytes)], json)
    lines = [
        f"Wrote {made.bundle} ({size(sum(made.files.values()))})",
        f"{made.model}{' (random weights)' * made.random_weights}, layers {made.layers[0]}:{made.layers[1]}"
        f"{' and the head' * made.head}, {made.recipe}, context {made.context}",
    ]
    for part in made.slices:
        graphs = [file for file in made.files if file.startswith(f"{part.name}_") and file.endswith(".onnx")]
        line = f"  {', '.join(graphs)} + {size(made.files[part.name + '.data'])} of weights"
        if made.calibration:
            line += (
                ": no samples to spare for an SNR"
                if part.snr_db is None
                else f": held-out SNR {part.snr_db:.1f} dB on cpu"
            )
        lines.append(line)
    if calibration := made.calibration:
        methods = ", ".join(made.methods) or "none"
        lines.append(f"Calibrated on {calibration.tokens} tokens ({calibration.source}); methods: {methods}")
        lines += [*calibration.notes, f"{made.bits_per_weight:.2f} bits a layer weight, {made.kv_bits}-bit KV cache"]
    for soc in dict.fromkeys(binary.soc for binary in made.binaries):
        binaries = [binary for binary in made.binaries if binary.soc == soc]
        total = size(sum(made.files[binary.file] for binary in binaries))
        lines.append(f"{len(binaries)} context binaries for {soc} ({total}), QNN {binaries[0].qnn_version}")
    if made.raised is not None:
        lines.append(f"Held-out KL {made.kl:.5f} on cpu. Raised to 8 bits: {', '.join(made.raised) or 'nothing'}")
    return show(made, [*lines, kv_line(made.kv_bytes)], json)
