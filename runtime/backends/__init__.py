"""The places where a graph can run, behind one interface."""

from runtime.backends.base import Backend
from runtime.chips import find_chip
from runtime.errors import SparkportError


def open_backend(name: str, soc: str | None = None) -> Backend:
    """`soc` is the chip that the emulator plays, or that a device must be."""
    chip = find_chip(soc) if soc else None
    if name == "cpu":
        from runtime.backends.cpu import CpuBackend

        return CpuBackend()
    if name == "qnn":
        from runtime.backends.qnn import QnnBackend

        return QnnBackend(chip)
    raise SparkportError(f"Unknown back end {name!r}. Use cpu or qnn.")
