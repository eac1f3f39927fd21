"""The `cpu` back end."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime as ort
import psutil

from sparkport.runtime.backends.base import Backend, Device, OpCost
from sparkport.runtime.backends.cpu.folding import FoldedWeights
from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.errors import BackendError


@dataclass(frozen=True)
class Loaded:
    session: ort.InferenceSession
    weights: Tensors

    def run(self, feeds: Tensors) -> Tensors:
        return run_session(self.session, feeds | self.weights)


class CpuBackend(Backend):
    device = Device(backend="cpu", where="cpu")

    def __init__(self, room: int | None = None) -> None:
        """Let dequantised weights take up to `room` bytes: by default a third of the free memory."""
        self._loaded: dict[Graph, Loaded] = {}
        self._folded = FoldedWeights(psutil.virtual_memory().available // 3 if room is None else room)

    def load(self, graph: Graph, taps: Sequence[str] = (), profile: Path | None = None) -> Loaded:
        """Load a graph, with the tensors `taps` as further outputs."""
        model = onnx.load(graph.path, load_external_data=False)
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, taps))
        weights = self._folded.take(model, graph.path.parent)
        return Loaded(cpu_session(model.SerializeToString(), graph.path.parent, profile), weights)

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        try:
            if graph not in self._loaded:
                self._loaded[graph] = self.load(graph)
            return [self._loaded[graph].run(feeds) for feeds in batch]
        except Exception as error:  # onnxruntime's errors share no base class
            raise BackendError(f"onnxruntime could not run {graph.path} on the CPU: {error}") from None

    def release(self, graph: Graph) -> None:
        self._loaded.pop(graph, None)

    def close(self) -> None:
        self._loaded.clear()

    def _profile(self, graph: Graph, feeds: Tensors) -> tuple[OpCost, ...]:
        with tempfile.TemporaryDirectory(prefix="sparkport-") as folder:
            loaded = self.load(graph, profile=Path(folder, "profile"))
            for _ in range(2):
                loaded.run(feeds)
            events = json.loads(Path(loaded.session.end_profiling()).read_bytes())
        # The warm run's events come last, and so replace the first run's.
        costs = {e["name"].removesuffix("_kernel_time"): e["dur"] for e in events if e["name"].endswith("_kernel_time")}
        return tuple(OpCost(name=name, cost=cost, unit="us") for name, cost in costs.items())
