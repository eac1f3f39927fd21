"""The interface of a back end: a graph and named inputs in, named outputs out, in batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, Protocol, Self

from runtime.bundle import Bundle
from runtime.encoding import Array, Tensors
from runtime.engine import Engine, Rows
from runtime.graph import Graph
from runtime.schema import Record

Where = Literal["cpu", "emulated", "hardware", "estimated"]


class Device(Record):
    """Where a figure came from."""

    backend: str
    where: Where
    soc: str | None = None
    qnn_version: str | None = None


class EngineLike(Protocol):
    """An `Engine`, here or at the far end of a connection."""

    def forward(self, tokens: Sequence[int], rows: Rows = ..., prefill: bool = ...) -> Array: ...
    def check(self, tokens: Sequence[int]) -> Array: ...
    def accept(self, count: int) -> None: ...
    def mark(self) -> None: ...
    def rewind(self, length: int) -> int: ...


class Backend(ABC):
    device: Device
    interactive = True
    """False for a route that only takes batches, and so cannot generate."""

    @abstractmethod
    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        """Run the whole graph on each set of inputs. It stays loaded until it is released."""

    @abstractmethod
    def release(self, graph: Graph) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def engine(self, bundle: Bundle) -> EngineLike:
        return Engine(bundle, self.run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
