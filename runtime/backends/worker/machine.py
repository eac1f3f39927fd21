"""What this machine has to run QNN on: an NPU, the emulator, or neither."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from platform import machine

from sparkport.runtime.backends.base import Where
from sparkport.runtime.backends.common.identity import confirm_chip
from sparkport.runtime.errors import BackendError
from sparkport.runtime.npu.chips import EMULATED_CHIP, Chip

_NO_NPU = {
    "win-arm64": "QNN finds no NPU on this machine. Install the Hexagon NPU driver from Windows Update.",
    "linux-aarch64": "QNN finds no NPU on this machine. A board needs /dev/fastrpc-cdsp, open to this user, and "
    "libcdsprpc.so: install its vendor's FastRPC package and NPU firmware.",
}


_NO_NPU_FOR_X86 = (
    "QNN finds no NPU on this Snapdragon. An x86-64 Python reaches it from 3.12 on, and an ARM64 one always. "
    "With one of those, install the Hexagon NPU driver from Windows Update."
)


def is_snapdragon_pc(description: str) -> bool:
    """Return whether this PC is a Snapdragon. Before 3.12, an x86-64 Python reports any machine as x86-64."""
    words = f"{description} {os.environ.get('PROCESSOR_IDENTIFIER', '')}".lower()
    return machine() == "ARM64" or "snapdragon" in words or "qualcomm" in words


def chip_description(root: Path = Path("/")) -> str:
    """Return the operating system's description of its chip."""
    if sys.platform == "win32":
        import winreg

        key = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as processor:
            return str(winreg.QueryValueEx(processor, "ProcessorNameString")[0])
    words = []
    for name in ("sys/devices/soc0/machine", "proc/device-tree/compatible"):
        with suppress(OSError):
            words += (root / name).read_text(errors="replace").replace("\0", " ").split()
    return " ".join(words)


def identify(platform: str, has_npu: bool, description: str, wanted: Chip | None) -> tuple[Where, Chip]:
    """Return whether graphs run on hardware or the emulator, and on which chip. `platform` is from `sysconfig`."""
    if platform == "linux-x86_64" or (platform == "win-amd64" and not (has_npu or is_snapdragon_pc(description))):
        return "emulated", wanted or EMULATED_CHIP
    if not has_npu and platform == "win-amd64":
        raise BackendError(_NO_NPU_FOR_X86)
    if not has_npu:
        raise BackendError(_NO_NPU.get(platform, f"QNN does not run on {platform}. Use --backend cpu, or a device."))
    return "hardware", confirm_chip(description, wanted, "The device")
