"""The QNN execution provider in a child process: the NPU on a Snapdragon, its emulator on x86-64 Linux."""

import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runtime.backends.base import Backend, Device, EngineLike
from runtime.backends.connection import Connection
from runtime.bundle import Bundle
from runtime.chips import Chip
from runtime.encoding import Array, Tensors
from runtime.engine import Rows
from runtime.errors import BackendError
from runtime.graph import Graph


def qnn_installed() -> bool:
    return importlib.util.find_spec("onnxruntime_qnn") is not None


def require_qnn() -> None:
    if not qnn_installed():
        raise BackendError(
            "QNN is not installed. On Linux or Windows run `pip install 'onnxruntime-qnn>=2'`; "
            "on macOS there is none, so use --backend cpu and leave out --soc."
        )


class QnnBackend(Backend):
    def __init__(
        self, chip: Chip | None = None, *, compile_only: bool = False, provider: Mapping[str, str] = {}
    ) -> None:
        """With `compile_only`, the chip need not be this machine's. `provider` options bypass every context binary."""
        require_qnn()
        # -P keeps a runtime.py in the user's folder from standing in for ours.
        paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
        env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        self._worker = Connection([sys.executable, "-P", "-m", "runtime.backends.worker"], env)
        self.device = Device(**self._worker.call("start", "open", chip and chip.key, dict(provider)))

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        return [self._worker.call(f"run {graph.path.name}", "run", asdict(graph), [feeds])[0] for feeds in batch]

    def release(self, graph: Graph) -> None:
        if self._worker.close.alive:
            self._worker.call(f"unload {graph.path.name}", "release", asdict(graph))

    def compile(
        self, models: Sequence[Path], loaders: Sequence[Path], chip: Chip, provider: Mapping[str, str] = {}
    ) -> None:
        """Write one context binary for all `models`, and for each an ONNX file that loads it from there."""
        doing = f"compile {models[0].name} for the {chip.name}"
        self._worker.call(doing, "compile", list(models), list(loaders), asdict(chip), dict(provider))

    def engine(self, bundle: Bundle) -> EngineLike:
        return RemoteEngine(self._worker, str(bundle.folder))

    def close(self) -> None:
        self._worker.close()


class RemoteEngine:
    """An engine in a worker, so that the cache never crosses the connection."""

    def __init__(self, worker: Connection, folder: str) -> None:
        self._worker = worker
        self._index = worker.call("load the bundle", "start_engine", folder)

    def forward(self, tokens: Sequence[int], rows: Rows = "last", prefill: bool = True) -> Array:
        return self._call("forward", list(tokens), rows, prefill)

    def check(self, tokens: Sequence[int]) -> Array:
        return self._call("check", list(tokens))

    def accept(self, count: int) -> None:
        self._call("accept", count)

    def mark(self) -> None:
        self._call("mark")

    def rewind(self, length: int) -> int:
        return self._call("rewind", length)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._worker.call("run the bundle", "engine", self._index, method, *arguments)
