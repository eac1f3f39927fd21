"""Which chip a device has, and which context binaries it can load."""

import re

from sparkport.runtime.backends.base import Device
from sparkport.runtime.bundle.graph import Graph, Precompiled
from sparkport.runtime.errors import BackendError
from sparkport.runtime.npu.chips import CHIPS, TAKEN_FOR, Chip, find_chip

# What Windows and Linux call the chips whose part numbers they do not give.
_OTHER_NAMES = {
    r"x1[ep]?\d{5}|snapdragon\S* x (elite|plus)": "xelite",
    r"x2e\d{5}|snapdragon\S* x2 elite": "x2elite",
    r"qcm6490|sc7280": "6490",
    r"qcs9100|sa8775p": "9075",
}


def recognise(description: str) -> Chip | None:
    """Return the chip that a system's description names, such as `qcom,sm8550` or `SM8750-AC`."""
    patterns = {f"{part.lower()}p?": chip.key for chip in CHIPS for part in chip.parts} | _OTHER_NAMES
    found = (key for pattern, key in patterns.items() if re.search(rf"\b(?:{pattern})\b", description.lower()))
    return find_chip(key) if (key := next(found, None)) else None


def unknown_chip(what: str, description: str) -> BackendError:
    return BackendError(
        f"{what} has a chip that sparkport does not know ({description or 'it gives no name'}). "
        f"If it is a Snapdragon, name one with the same NPU with --soc: {', '.join(chip.key for chip in CHIPS)}."
    )


def confirm_chip(description: str, wanted: Chip | None, what: str) -> Chip:
    """Return the chip of the device `what`, which must be `wanted`. An unrecognised chip is taken to be `wanted`."""
    found = recognise(description)
    if found is None and wanted is None:
        raise unknown_chip(what, description)
    if found and wanted and found != wanted:
        raise BackendError(
            f"{what} is a Snapdragon {found.name}, but the bundle or --soc names the {wanted.name}. "
            f"Pass --soc {found.key}, or run `sparkport compile BUNDLE --soc {found.key}`."
        )
    chip = found or wanted
    assert chip is not None
    return chip


def recorded_name(description: str, chip: Chip) -> str:
    """Return the name under which results record a device's chip, which was taken for `chip`."""
    if recognise(description):
        return chip.key
    return f"{' '.join(description.split()) or 'an unnamed chip'}{TAKEN_FOR}{chip.key}"


def release_of(version: str) -> tuple[int, ...]:
    """Return (2, 51) for `2.51.0.260929`. A QNN runtime loads the binaries of its own release and of older ones."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def loadable_binary(graph: Graph, device: Device) -> Precompiled | None:
    chip = find_chip(str(device.soc))
    for binary in graph.binaries:
        if device.where == "hardware":
            loads = release_of(binary.qnn_version) <= release_of(str(device.qnn_version))
        else:  # the emulator crashes on a binary with shared weights
            loads = binary.qnn_version == device.qnn_version and not binary.shared
        if loads and binary.soc == chip.key and binary.vtcm_mb <= chip.vtcm_mb:
            return binary
    return None
