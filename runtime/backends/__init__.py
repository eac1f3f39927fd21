"""The places where a graph can run, behind the one interface in `base`.

The routes are `cpu`, `qnn`, `ssh`, `adb` and `aihub`. `qnn` and `ssh` talk to a `worker`, which holds the `htp`
sessions. `common` has what several routes need.
"""

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.backends.common.identity import unknown_chip
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import TAKEN_FOR, Chip, find_chip
from sparkport.runtime.progress import note


def open_backend(name: str, soc: str | None = None, *, by_user: bool = True) -> Backend:
    """Open a back end by name.

    `soc` is the chip that the emulator plays, or that a device must have. An unknown chip is taken for `soc` only if
    the user named it.
    """
    backend = _open(name, find_chip(soc) if soc else None)
    detected, unknown, taken = (backend.device.soc or "").rpartition(TAKEN_FOR)
    if unknown and not by_user:
        backend.close()
        raise unknown_chip(backend.device.backend, detected)
    if unknown:
        note(f"Warning: sparkport does not know the chip of {name} ({detected}), and treats it as {taken}.")
    return backend


def _open(name: str, chip: Chip | None) -> Backend:
    match name.partition("://"):
        case "cpu", "", _:
            from sparkport.runtime.backends.cpu.backend import CpuBackend

            return CpuBackend()
        case "qnn", "", _:
            from sparkport.runtime.backends.qnn import QnnBackend

            return QnnBackend(chip)
        case "ssh", "://", address:
            from sparkport.runtime.backends.ssh.backend import SshBackend

            return SshBackend(address, chip)
        case "adb", "://", serial:
            from sparkport.runtime.backends.adb.backend import AdbBackend

            return AdbBackend(serial, chip)
        case "aihub", "://", device:
            from sparkport.runtime.backends.aihub.backend import AiHubBackend

            return AiHubBackend(device, chip)
    raise SparkportError(
        f"Unknown back end {name!r}. Use cpu, qnn, ssh://[user@]host[:port], adb://[serial] or aihub://device name."
    )
