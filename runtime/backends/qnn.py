"""The QNN execution provider in a child process: the NPU on a Snapdragon, its emulator on an x86-64 PC."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from sparkport.runtime.backends.worker.client import WorkerBackend
from sparkport.runtime.backends.worker.connection import Connection
from sparkport.runtime.errors import BackendError
from sparkport.runtime.files import child_environment
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.npu.loaders import finish_loader


def qnn_installed() -> bool:
    return importlib.util.find_spec("onnxruntime_qnn") is not None


def compiler_version() -> str | None:
    if not qnn_installed():
        return None
    import onnxruntime_qnn  # loads no native library

    return str(onnxruntime_qnn.build_and_package_info.qnn_version)


def require_qnn() -> None:
    if not qnn_installed():
        raise BackendError(
            "QNN is not installed. On Linux or Windows run `pip install 'onnxruntime-qnn>=2'`; "
            "on macOS there is none, so use --backend cpu and leave out --soc."
        )


class QnnBackend(WorkerBackend):
    def __init__(
        self, chip: Chip | None = None, *, compile_only: bool = False, provider: Mapping[str, str] = {}
    ) -> None:
        """Start a worker.

        With `compile_only`, the chip need not be this machine's. `provider` options bypass every binary.
        """
        require_qnn()
        command = [sys.executable, "-P", "-m", "sparkport.runtime.backends.worker.service"]
        worker = Connection(command, child_environment())
        super().__init__(worker, "qnn", chip, compile_only, provider)

    def compile(
        self, models: Sequence[Path], loaders: Sequence[Path], chip: Chip, provider: Mapping[str, str] = {}
    ) -> None:
        """Write one context binary for all `models`, and for each an ONNX file that loads it from there."""
        doing = f"compile {models[0].name} for the {chip.name}"
        paths = ([path.absolute() for path in group] for group in (models, loaders))
        self._worker.call(doing, "compile", *paths, asdict(chip), dict(provider))
        for loader in loaders:
            finish_loader(loader)
