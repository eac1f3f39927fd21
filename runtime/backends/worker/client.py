"""A back end whose graphs and KV cache live in a worker."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from sparkport.runtime.backends.base import Backend, Device, EngineLike, Timing
from sparkport.runtime.backends.worker.connection import Connection
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.engine.engine import Rows
from sparkport.runtime.npu.chips import Chip, find_chip
from sparkport.runtime.npu.memory import graphs_to_load


class WorkerBackend(Backend):
    def __init__(
        self,
        worker: Connection,
        name: str,
        chip: Chip | None,
        compile_only: bool = False,
        provider: Mapping[str, str] = {},
    ) -> None:
        self._worker = worker
        try:
            device, self.details = worker.call("start", "open", name, chip and chip.key, compile_only, dict(provider))
        except BaseException:
            worker.close()
            raise
        self.device = Device(**device)
        self._loaded: dict[Graph, dict[str, Any]] = {}

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        return list(self._run_each(graph, batch))

    def release(self, graph: Graph) -> None:
        if (placed := self._loaded.pop(graph, None)) and self._worker.close.alive:
            self._worker.call(f"unload {graph.path.name}", "release", placed)

    def timing(self, graph: Graph, feeds: Tensors, runs: int, ops: bool = False, caches: Sequence[str] = ()) -> Timing:
        placed = asdict(self._place_graph(graph))
        return Timing(**self._worker.call(f"time {graph.path.name}", "timing", placed, feeds, runs, ops, list(caches)))

    def prepare(self, bundle: Bundle) -> None:
        self._worker.call("compile the bundle", "prepare", self._place_bundle(bundle))

    def copied_bytes(self) -> int | None:
        return int(self._worker.call("count its copies", "copied_bytes"))

    def engine(self, bundle: Bundle) -> EngineLike:
        bundle.require_same(bundle.manifest.files)  # the worker opens the folder afresh
        keys = graphs_to_load(bundle, find_chip(str(self.device.soc)))
        return RemoteEngine(self._worker, self._place_bundle(bundle), keys)

    def ran_shipped(self, graph: Graph) -> bool:
        return bool(self._worker.call("say what it ran", "ran_shipped", graph.key))

    def close(self) -> None:
        self._worker.close()

    def _run_each(self, graph: Graph, batch: Sequence[Tensors]) -> Iterator[Tensors]:
        if graph not in self._loaded:
            self._loaded[graph] = asdict(self._place_graph(graph))
        for feeds in batch:
            yield self._worker.call(f"run {graph.path.name}", "run", self._loaded[graph], feeds)

    def _place_graph(self, graph: Graph) -> Graph:
        """Make a graph's files available to the worker, and return the graph with its paths there."""
        return graph

    def _place_bundle(self, bundle: Bundle) -> str:
        return str(bundle.folder)


class RemoteEngine:
    """An engine in a worker, so that the cache never crosses the connection."""

    def __init__(self, worker: Connection, folder: str, keys: list[str]) -> None:
        self._worker = worker
        self._index = worker.call("load the bundle", "start_engine", folder, keys)

    def forward(self, tokens: Sequence[int], rows: Rows = "last", prefill: bool = True) -> Array:
        return self._call("forward", list(tokens), rows, prefill)

    def restart(self, entries: Tensors) -> None:
        self._call("restart", entries)

    def check(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Array:
        return self._call("check", list(tokens), None if parents is None else list(parents))

    def accept(self, rows: Sequence[int]) -> None:
        self._call("accept", list(rows))

    def widest(self) -> int:
        return self._call("widest")

    def head_inputs(self) -> Array:
        return self._call("head_inputs")

    def mark(self) -> None:
        self._call("mark")

    def rewind(self, length: int) -> int:
        return self._call("rewind", length)

    def state_bytes(self) -> int:
        return self._call("state_bytes")

    def save(self, key: int) -> None:
        self._call("save", key)

    def restore(self, key: int) -> None:
        self._call("restore", key)

    def forget(self, key: int) -> None:
        self._call("forget", key)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._worker.call("run the bundle", "engine", self._index, method, *arguments)
