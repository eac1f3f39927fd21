"""Read what QNN writes: its logs and its profiles."""

import csv
import re
from dataclasses import dataclass

from sparkport.runtime.backends.base import OpCost

_KNOWN_FAILURES = {
    r"no space left|disk quota exceeded": "The device is full. Free some space on it.",
    r"stub lib id mismatch|(stub|skel).{0,40}mismatch": (
        "The NPU loaded the device's own, older QNN libraries. Restart the device, and check that the "
        "QNN files in use all come from one release."
    ),
    r"libcdsprpc": "The device lacks libcdsprpc, the NPU's driver library. Install its vendor's FastRPC package.",
    r"\b14001\b|failed to load skel|transport layer setup failed|DspTransport.{0,40}fail": (
        "The NPU cannot be reached. Check that the device lets this user open it, and that the chip is the one named."
    ),
    r"(err\w*|code)\W{1,3}(5005|0x138d)\b|vtcm size.{0,40}unsupported": (
        "The context binary probably asks for more on-chip memory (VTCM) than this chip has. Run "
        "`sparkport compile BUNDLE --soc CHIP` with the device's own chip."
    ),
    r"(err\w*|code)\W{1,3}(5000|30010)\b|newer context binary": (
        "The context binary does not suit the device's chip or QNN release. Use a QAIRT SDK at least as new as "
        "the compiler, and compile for this chip."
    ),
    r"unsupported model IR version": (
        "A newer onnxruntime wrote the bundle's loaders. Run `sparkport compile` on it again, or upgrade onnxruntime."
    ),
    r"failed to (map|allocate)|fastrpc memory map|out of memory": (
        "The NPU ran out of memory. Close other programs, or build with --recipe w4a16 or a shorter --context."
    ),
    r"CANNOT LINK EXECUTABLE|exec format error|not executable": (
        "The SDK's programs do not run on this device. It needs 64-bit Android, and the SDK's aarch64-android files."
    ),
}


def diagnose(log: str, error: str = "") -> str:
    """Return the meaning of a known failure and the log's most telling lines, to be put after a sentence."""
    lines = [re.sub(r"^\d{4}-.*?\] ", "", line).strip() for line in log.splitlines()]
    telling = [line for line in lines if re.search(r"error|fail|support|invalid|cannot|no space", line, re.IGNORECASE)]
    telling = [line.removeprefix("REASON : ") for line in lines if line.startswith("REASON : ")] or telling
    known = (text for sign, text in _KNOWN_FAILURES.items() if re.search(sign, f"{error}\n{log}", re.IGNORECASE))
    meaning = next((f" {text}" for text in known), "")
    return meaning + "".join(f"\n  {line[:300]}" for line in list(dict.fromkeys(telling))[:5])


@dataclass(frozen=True)
class Event:
    message: str
    value: float
    unit: str
    source: str
    level: str
    name: str


def profile_events(text: str) -> list[Event]:
    """Parse the CSV profile that the provider and qnn-profile-viewer both write."""
    rows = ([cell.strip() for cell in row] for row in csv.reader(text.splitlines()))
    return [
        Event(row[1], float(row[2]), row[3], row[4], row[5], row[6])
        for row in rows
        if len(row) >= 7 and re.fullmatch(r"\d+(\.\d+)?", row[2])
    ]


def op_cycles(events: list[Event]) -> tuple[OpCost, ...]:
    """Return each op's cycles in the last run."""
    last = {event.name: event.value for event in events if (event.level, event.unit) == ("SUB-EVENT", "CYCLES")}
    return tuple(
        OpCost(name=re.sub(r"[: ]OpId_.*| \(cycles\)", "", name), cost=cost, unit="cycles")
        for name, cost in last.items()
    )
