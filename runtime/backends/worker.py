"""The process that holds the QNN library, and beside it the KV cache. It answers calls until its input closes."""

import os
import sys
from pathlib import Path
from typing import Any

from runtime.backends import wire
from runtime.backends.base import EngineLike
from runtime.bundle import Bundle
from runtime.chips import Chip, find_chip
from runtime.encoding import Tensors
from runtime.errors import SparkportError
from runtime.graph import Graph, Precompiled


class Service:
    def open(self, soc: str | None, provider: dict[str, str]) -> dict[str, Any]:
        from runtime.backends.htp import HtpBackend

        self._backend = HtpBackend(find_chip(soc) if soc else None, provider)
        self._engines: list[EngineLike] = []
        return self._backend.device.model_dump()

    def run(self, graph: dict[str, Any], batch: list[Tensors]) -> list[Tensors]:
        return self._backend.run(_graph(graph), batch)

    def release(self, graph: dict[str, Any]) -> None:
        self._backend.release(_graph(graph))

    def compile(self, models: list[str], loaders: list[str], chip: dict[str, Any], provider: dict[str, str]) -> None:
        from runtime.backends.htp import compile_graphs

        compile_graphs([Path(m) for m in models], [Path(name) for name in loaders], Chip(**chip), provider)

    def start_engine(self, folder: str) -> int:
        self._engines.append(self._backend.engine(Bundle(folder)))
        return len(self._engines) - 1

    def engine(self, index: int, method: str, *arguments: Any) -> Any:
        return getattr(self._engines[index], method)(*arguments)


def _graph(fields: dict[str, Any]) -> Graph:
    binaries = tuple(
        Precompiled(**b | {"loader": Path(b["loader"]), "binary": Path(b["binary"])}) for b in fields["binaries"]
    )
    return Graph(Path(fields["path"]), tuple(map(Path, fields["data"])), fields["key"], binaries)


def serve() -> None:
    # The library prints to standard output, so replies take that pipe over and its prints join the log.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    service = Service()
    while True:
        try:
            method, *arguments = wire.receive(sys.stdin.buffer)
        except EOFError:
            os._exit(0)  # unloading the library at exit can crash
        try:
            reply = {"result": getattr(service, method)(*arguments)}
        except SparkportError as error:
            reply = {"refused": str(error)}
        except Exception as error:
            reply = {"failed": str(error)}
        wire.send(replies, reply)


if __name__ == "__main__":
    serve()
