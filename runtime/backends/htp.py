"""Sessions on the QNN execution provider. The library prints and can crash, so only a worker imports this."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort
import onnxruntime_qnn

from runtime.backends.base import Backend, Device
from runtime.backends.cpu import run_session
from runtime.chips import EMULATED_CHIP, Chip
from runtime.encoding import Tensors
from runtime.files import cache_entry, key_of, replacing
from runtime.graph import Graph

QNN_VERSION: str = onnxruntime_qnn.build_and_package_info.qnn_version


@cache
def _devices() -> list[Any]:
    ort.register_execution_provider_library(onnxruntime_qnn.EP_NAME, onnxruntime_qnn.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == onnxruntime_qnn.EP_NAME]


def open_session(
    model: Path, chip: Chip, entries: Mapping[str, str] = {}, provider: Mapping[str, str] = {}
) -> ort.InferenceSession:
    """A session that runs every op on the NPU, or an error."""
    options = ort.SessionOptions()
    for key, value in {"session.disable_cpu_ep_fallback": "1", **entries}.items():
        options.add_session_config_entry(key, value)
    settings = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "offload_graph_io_quantization": "0",
        "soc_model": str(chip.soc_model),
        "htp_arch": str(chip.htp),
        "htp_graph_finalization_optimization_mode": "3",
    }
    options.add_provider_for_devices(_devices(), settings | dict(provider))
    session = ort.InferenceSession(str(model), options, enable_fallback=False)
    session.disable_fallback()
    return session


def compile_graphs(
    models: Sequence[Path], loaders: Sequence[Path], chip: Chip, provider: Mapping[str, str] = {}
) -> None:
    """Write one context binary for all `models`, beside the first of the ONNX files `loaders` that load from it."""
    for model, loader in zip(models, loaders, strict=True):
        entries = {"ep.context_enable": "1", "ep.context_embed_mode": "0", "ep.context_file_path": str(loader)}
        if len(models) > 1:
            entries |= {"ep.share_ep_contexts": "1", "ep.stop_share_ep_contexts": str(int(model == models[-1]))}
        # The model's path goes into the binary, which should be the same bytes wherever it is built.
        with contextlib.chdir(model.parent):
            open_session(Path(model.name), chip, entries, provider)


class HtpBackend(Backend):
    def __init__(self, chip: Chip | None, provider: Mapping[str, str] = {}) -> None:
        self._provider = provider
        self._chip = chip or EMULATED_CHIP
        self.device = Device(backend="qnn", where="emulated", soc=self._chip.key, qnn_version=QNN_VERSION)
        self._sessions: dict[Graph, ort.InferenceSession] = {}

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        if graph not in self._sessions:
            self._sessions[graph] = open_session(self._loader(graph), self._chip, provider=self._provider)
        return [run_session(self._sessions[graph], feeds) for feeds in batch]

    def release(self, graph: Graph) -> None:
        self._sessions.pop(graph, None)

    def close(self) -> None:
        self._sessions.clear()

    def _loader(self, graph: Graph) -> Path:
        if self._provider:
            return graph.path
        for binary in graph.binaries:
            # The emulator crashes on a binary with shared weights.
            if (binary.soc, binary.qnn_version) == (self._chip.key, QNN_VERSION) and not binary.shared:
                return binary.loader
        if graph.key is None:
            return graph.path
        kept = cache_entry("binaries", key_of(graph.key, self._chip.soc_model, QNN_VERSION, ort.__version__))
        if not kept.exists():
            with contextlib.suppress(OSError), replacing(kept) as scratch:  # another process may finish first
                scratch.mkdir()
                compile_graphs([graph.path], [scratch / "graph.onnx"], self._chip)
        return kept / "graph.onnx" if os.access(kept, os.R_OK) else graph.path
