"""The back end inside a worker: graphs loaded on this machine's NPU or emulator."""

import platform
import sysconfig
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import onnxruntime as ort

from sparkport.runtime.backends import htp
from sparkport.runtime.backends.base import Backend, Device, EngineLike, OpCost, Timing, Where
from sparkport.runtime.backends.common.identity import loadable_binary, recorded_name
from sparkport.runtime.backends.common.logs import op_cycles, profile_events
from sparkport.runtime.backends.cpu.session import run_session
from sparkport.runtime.backends.worker.buffers import BoundSession, Buffers, shared_memory
from sparkport.runtime.backends.worker.first_use import kept_loaders
from sparkport.runtime.backends.worker.machine import chip_description, identify
from sparkport.runtime.backends.worker.residency import shared_loaders
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.engine.engine import Engine
from sparkport.runtime.npu.chips import EMULATED_CHIP, Chip

_BURST = {"htp_performance_mode": "burst", "rpc_control_latency": "100"}
_SHARED = {"enable_htp_shared_memory_allocator": "1"}


class HtpBackend(Backend):
    def __init__(
        self,
        name: str,
        chip: Chip | None,
        compile_only: bool,
        provider: Mapping[str, str],
        progress: Callable[[], None],
    ) -> None:
        where: Where = "emulated"
        self._chip, self._provider, self._progress = chip or EMULATED_CHIP, provider, progress
        npu, soc = htp.real_npu(), self._chip.key
        if not compile_only:
            where, self._chip = identify(sysconfig.get_platform(), npu is not None, chip_description(), chip)
            soc = recorded_name(chip_description(), self._chip) if where == "hardware" else self._chip.key
        self.device = Device(backend=name, where=where, soc=soc, qnn_version=htp.QNN_VERSION)
        memory = shared_memory(npu) if where == "hardware" else None
        self.buffers = Buffers(memory)
        self._options = (_BURST if where == "hardware" else {}) | ({} if memory is None else _SHARED) | dict(provider)
        self.details = {
            "platform": sysconfig.get_platform(),
            "python": platform.python_version(),
            "onnxruntime": ort.__version__,
            "shared memory": "not offered" if memory is None else "in use",
        }
        self._sessions: dict[Graph, BoundSession] = {}
        self._resident: dict[Graph, BoundSession] = {}
        self._shared: dict[str | None, Path] = {}
        self.shipped: set[str | None] = set()

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        self._progress()
        session = self._resident.get(graph) or self._sessions.get(graph)
        if session is None:
            session = self._sessions[graph] = self._open(graph)
        return [session(feeds) for feeds in batch]

    def prepare(self, bundle: Bundle) -> None:
        for loaders in () if self._provider else shared_loaders(bundle, self.device):
            self._shared |= {graph.key: loader for graph, loader in loaders.items()}
            self._progress()

    def engine(self, bundle: Bundle, keys: Collection[str] | None = None) -> EngineLike:
        """Return an engine.

        The graphs of one binary are loaded together and kept, since only then do they share weights.
        """
        self.prepare(bundle)
        for graph in (graph for part in bundle.manifest.slices for graph in bundle.graphs(part)):
            if graph.key in self._shared and graph not in self._resident:
                self._progress()
                self._resident[graph] = self._open(graph, {"ep.share_ep_contexts": "1"})
        return Engine(bundle, self.run, self.buffers.allocate, keys)

    def timing(self, graph: Graph, feeds: Tensors, runs: int, ops: bool = False, caches: Sequence[str] = ()) -> Timing:
        """Time a graph with its caches in the bound buffers, as they are when generating."""
        self._loader(graph)  # compiling happens once, and is no part of loading
        bound = {name: self.buffers.allocate(feeds[name].shape, feeds[name].dtype) for name in caches}
        for name, cache in bound.items():
            cache[...] = feeds[name]
        binary = loadable_binary(graph, self.device)
        shared = graph.key in self._shared or bool(binary and binary.shared)
        return super().timing(graph, feeds | bound, runs, ops).replace(shared=shared)

    def release(self, graph: Graph) -> None:
        self._sessions.pop(graph, None)

    def close(self) -> None:
        self._sessions.clear()

    def _open(self, graph: Graph, entries: Mapping[str, str] = {}) -> BoundSession:
        loader = self._loader(graph)
        session = htp.open_session(loader, self._chip, entries, self._options)
        if any(loader == binary.loader for binary in graph.binaries):
            self.shipped.add(graph.key)
        return BoundSession(session, self.buffers)

    def _profile(self, graph: Graph, feeds: Tensors) -> tuple[OpCost, ...]:
        with tempfile.TemporaryDirectory(prefix="sparkport-", ignore_cleanup_errors=True) as folder:
            file = Path(folder, "profile.csv")
            options = self._options | {"profiling_level": "detailed", "profiling_file_path": str(file)}
            session = htp.open_session(self._loader(graph), self._chip, provider=options)
            for _ in range(2):
                self._progress()
                run_session(session, feeds)
            del session
            return op_cycles(profile_events(file.read_text(errors="replace")))

    def _loader(self, graph: Graph) -> Path:
        if self._provider:
            return graph.path
        if graph.key in self._shared:
            return self._shared[graph.key]
        if binary := loadable_binary(graph, self.device):
            return binary.loader
        return graph.path if graph.key is None else kept_loaders([graph], self._chip)[0]
