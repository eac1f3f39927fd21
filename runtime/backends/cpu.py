"""onnxruntime on the CPU, doing a graph's arithmetic as it is written."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort

from runtime.backends.base import Backend, Device, OpCost
from runtime.encoding import Tensors
from runtime.errors import BackendError
from runtime.graph import Graph


def cpu_session(
    model: Path | bytes, data_folder: Path | None = None, profile: Path | None = None
) -> ort.InferenceSession:
    """`data_folder` is where a model given as bytes has its external data."""
    options = ort.SessionOptions()
    if data_folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    # Its optimiser would turn dequantise + MatMul into an int8 kernel, which rounds far more than the NPU.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        options.intra_op_num_threads = int(threads)
    # Many sessions take turns, so none may keep the cores spinning or hold an arena of its own.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    return ort.InferenceSession(model if isinstance(model, bytes) else str(model), options, ["CPUExecutionProvider"])


def run_session(session: ort.InferenceSession, feeds: Tensors) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))


class CpuBackend(Backend):
    device = Device(backend="cpu", where="cpu")

    def __init__(self) -> None:
        self._sessions: dict[Graph, ort.InferenceSession] = {}

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        try:
            if graph not in self._sessions:
                self._sessions[graph] = cpu_session(graph.path)
            return [run_session(self._sessions[graph], feeds) for feeds in batch]
        except Exception as error:  # onnxruntime's errors share no base class
            raise BackendError(f"onnxruntime could not run {graph.path} on the CPU: {error}") from None

    def release(self, graph: Graph) -> None:
        self._sessions.pop(graph, None)

    def close(self) -> None:
        self._sessions.clear()

    def _profile(self, graph: Graph, feeds: Tensors) -> tuple[OpCost, ...]:
        with tempfile.TemporaryDirectory(prefix="sparkport-") as folder:
            session = cpu_session(graph.path, profile=Path(folder, "profile"))
            for _ in range(2):
                run_session(session, feeds)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        # The warm run's events come last, and so replace the first run's.
        costs = {e["name"].removesuffix("_kernel_time"): e["dur"] for e in events if e["name"].endswith("_kernel_time")}
        return tuple(OpCost(name=name, cost=cost, unit="us") for name, cost in costs.items())
