"""The worker's side of a connection. It answers calls until its input closes."""

import errno
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter

from sparkport.runtime.backends.base import EngineLike
from sparkport.runtime.backends.worker import uploads, wire
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.npu.chips import Chip, find_chip

_SECONDS_BETWEEN_SIGNS = 0.25
_graph = TypeAdapter(Graph).validate_python


class Service:
    held = staticmethod(uploads.held)
    append = staticmethod(uploads.append)
    assemble = staticmethod(uploads.assemble)

    def __init__(self, replies: IO[bytes]) -> None:
        self._replies, self._last_sign = replies, 0.0
        self._engines: list[EngineLike] = []

    def open(self, name: str, soc: str | None, compile_only: bool, provider: dict[str, str]) -> list[Any]:
        from sparkport.runtime.backends.worker.sessions import HtpBackend

        self._backend = HtpBackend(name, find_chip(soc) if soc else None, compile_only, provider, self._show_progress)
        return [self._backend.device.model_dump(), self._backend.details]

    def run(self, graph: dict[str, Any], feeds: Tensors) -> Tensors:
        return self._backend.run(_graph(graph), [feeds])[0]

    def release(self, graph: dict[str, Any]) -> None:
        self._backend.release(_graph(graph))

    def timing(self, graph: dict[str, Any], feeds: Tensors, runs: int, ops: bool, caches: list[str]) -> dict[str, Any]:
        return self._backend.timing(_graph(graph), feeds, runs, ops, caches).model_dump()

    def compile(self, models: list[str], loaders: list[str], chip: dict[str, Any], provider: dict[str, str]) -> None:
        from sparkport.runtime.backends.htp import compile_graphs

        compile_graphs([Path(m) for m in models], [Path(name) for name in loaders], Chip(**chip), provider)

    def ran_shipped(self, key: str) -> bool:
        return key in self._backend.shipped

    def copied_bytes(self) -> int:
        return self._backend.buffers.copied_bytes

    def prepare(self, folder: str) -> None:
        self._backend.prepare(Bundle(folder))

    def start_engine(self, folder: str, keys: list[str]) -> int:
        self._engines.append(self._backend.engine(Bundle(folder), keys))
        return len(self._engines) - 1

    def engine(self, index: int, method: str, *arguments: Any) -> Any:
        return getattr(self._engines[index], method)(*arguments)

    def _show_progress(self) -> None:
        """Tell the host that work goes on, so that its time limit applies to one graph and not to a whole call."""
        if time.monotonic() - self._last_sign > _SECONDS_BETWEEN_SIGNS:
            wire.send(self._replies, {"working": True})
            self._last_sign = time.monotonic()


def _answer(service: object, method: str, arguments: list[Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(service, method)(*arguments)}
    except SparkportError as error:
        return {"refused": str(error), "by_device": isinstance(error, BackendError)}
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return {"failed": "its disk is full. Free some space there, and run the same command again."}
        return {"failed": str(error)}


def serve(make: Callable[[IO[bytes]], object] = Service) -> None:
    """Answer the host's calls with the methods of a service, which `make` builds from the stream of replies."""
    # The library prints to standard output, so replies take that pipe over and its prints join the log.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    service = make(replies)
    try:
        while True:
            if call := wire.receive(sys.stdin.buffer):  # an empty message only says that the host is still there
                wire.send(replies, _answer(service, call[0], call[1:]))
    except (EOFError, OSError, KeyboardInterrupt):
        os._exit(0)  # unloading the library at exit can crash


if __name__ == "__main__":
    serve()
