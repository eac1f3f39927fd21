"""The back end inside a worker: graphs loaded on this machine's NPU or emulator."""

import os
import platform
import sysconfig
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import onnxruntime as ort

from sparkport.runtime.backends import htp
from sparkport.runtime.backends.base import Backend, Device, EngineLike, OpCost, Timing, Where
from sparkport.runtime.backends.common.identity import loadable_binary
from sparkport.runtime.backends.common.logs import op_cycles, profile_events
from sparkport.runtime.backends.cpu.session import run_session
from sparkport.runtime.backends.worker.buffers import BoundSession, shared_memory
from sparkport.runtime.backends.worker.machine import chip_description, identify
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.files import cache_entry, key_of, replacing
from sparkport.runtime.npu.chips import EMULATED_CHIP, Chip

Runner = Callable[[Tensors], Tensors]
_BURST = {"htp_performance_mode": "burst", "rpc_control_latency": "100"}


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
        npu = htp.real_npu()
        if not compile_only:
            where, self._chip = identify(sysconfig.get_platform(), npu is not None, chip_description(), chip)
        self.device = Device(backend=name, where=where, soc=self._chip.key, qnn_version=htp.QNN_VERSION)
        self._options = (_BURST if where == "hardware" else {}) | dict(provider)
        self._memory = shared_memory(npu) if where == "hardware" else None
        self.details = {
            "platform": sysconfig.get_platform(),
            "python": platform.python_version(),
            "onnxruntime": ort.__version__,
            "shared memory": "not offered" if self._memory is None else "in use",
        }
        self._runners: dict[Graph, Runner] = {}
        self._resident: dict[Graph, Runner] = {}
        self.shipped: set[str | None] = set()

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        self._progress()
        runner = self._resident.get(graph) or self._runners.get(graph)
        if runner is None:
            runner = self._runners[graph] = self._open(self._loader(graph))
        if not self._provider and loadable_binary(graph, self.device):
            self.shipped.add(graph.key)
        return [runner(feeds) for feeds in batch]

    def engine(self, bundle: Bundle) -> EngineLike:
        """The graphs of one binary hold its weights once only if they are loaded together, and stay together."""
        for part in bundle.manifest.slices if self.device.where == "hardware" and not self._provider else ():
            for graph in bundle.graphs(part):
                binary = loadable_binary(graph, self.device)
                if binary and binary.shared and graph not in self._resident:
                    self._progress()
                    self._resident[graph] = self._open(binary.loader, {"ep.share_ep_contexts": "1"})
        return super().engine(bundle)

    def timing(self, graph: Graph, feeds: Tensors, runs: int, ops: bool = False) -> Timing:
        self._loader(graph)  # compiling happens once, and is no part of loading
        return super().timing(graph, feeds, runs, ops)

    def release(self, graph: Graph) -> None:
        self._runners.pop(graph, None)

    def close(self) -> None:
        self._runners.clear()

    def _open(self, model: Path, entries: Mapping[str, str] = {}) -> Runner:
        if self._memory is None:
            return partial(run_session, htp.open_session(model, self._chip, entries, self._options))
        options = self._options | {"enable_htp_shared_memory_allocator": "1"}
        return BoundSession(htp.open_session(model, self._chip, entries, options), self._memory)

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
        if binary := loadable_binary(graph, self.device):
            return binary.loader
        if graph.key is None:
            return graph.path
        kept = cache_entry("binaries", key_of(graph.key, self._chip, htp.QNN_VERSION, ort.__version__))
        if not kept.exists():
            with suppress(OSError), replacing(kept) as scratch:  # another process may finish first
                scratch.mkdir()
                htp.compile_graphs([graph.path], [scratch / "graph.onnx"], self._chip)
        return kept / "graph.onnx" if os.access(kept, os.R_OK) else graph.path
