"""The interface of a back end: a graph and named inputs in, named outputs out, in batches."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, Self

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.engine.engine import Engine, Rows
from sparkport.runtime.schema import Record

Where = Literal["cpu", "emulated", "hardware", "estimated"]


class Device(Record):
    """The back end and chip on which a figure was measured."""

    backend: str
    where: Where
    soc: str | None = None
    qnn_version: str | None = None


class OpCost(Record):
    name: str
    cost: float
    unit: Literal["cycles", "us"]


class Timing(Record):
    """One graph's times, by the clock of the machine that ran it.

    With a `shared` binary, its whole slice was loaded.
    """

    load_seconds: float
    seconds: tuple[float, ...]
    ops: tuple[OpCost, ...] = ()
    shared: bool = False


class EngineLike(Protocol):
    """An `Engine`, here or at the far end of a connection."""

    def forward(self, tokens: Sequence[int], rows: Rows = ..., prefill: bool = ...) -> Array: ...
    def restart(self, entries: Tensors) -> None: ...
    def check(self, tokens: Sequence[int], parents: Sequence[int] | None = ...) -> Array: ...
    def accept(self, rows: Sequence[int]) -> None: ...
    def widest(self) -> int: ...
    def head_inputs(self) -> Array: ...
    def mark(self) -> None: ...
    def rewind(self, length: int) -> int: ...
    def state_bytes(self) -> int: ...
    def save(self, key: int) -> None: ...
    def restore(self, key: int) -> None: ...
    def forget(self, key: int) -> None: ...


class Backend(ABC):
    device: Device
    interactive = True
    """False for a back end that only takes batches, and so cannot generate."""
    details: Mapping[str, str] = {}
    """The facts about the device that `doctor` prints."""

    @abstractmethod
    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        """Run the whole graph on each set of inputs. It stays loaded until it is released."""

    @abstractmethod
    def release(self, graph: Graph) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def prepare(self, bundle: Bundle) -> None:  # noqa: B027
        """Compile what `engine` would, so that `timing` loads the same binaries."""

    def copied_bytes(self) -> int | None:
        """Return the bytes that engines have copied into and out of bound buffers, or None if there are no such
        buffers.
        """
        return None

    def engine(self, bundle: Bundle) -> EngineLike:
        return Engine(bundle, self.run)

    def ran_shipped(self, graph: Graph) -> bool:
        """Return whether the graph was loaded from the bundle's own context binary for `device.soc`."""
        return False

    def timing(self, graph: Graph, feeds: Tensors, runs: int, ops: bool = False, caches: Sequence[str] = ()) -> Timing:
        """Load the graph afresh, warm it up, and time `runs` runs. With `ops`, profile one more.

        `caches` names the inputs that stay in place while generating.
        """
        self.release(graph)
        load_seconds, _, *seconds = (self._seconds(graph, batch) for batch in [[], *[[feeds]] * (1 + runs)])
        self.release(graph)
        return Timing(load_seconds=load_seconds, seconds=tuple(seconds), ops=self._profile(graph, feeds) if ops else ())

    def _seconds(self, graph: Graph, batch: Sequence[Tensors]) -> float:
        started = time.perf_counter()
        self.run(graph, batch)
        return time.perf_counter() - started

    def _profile(self, graph: Graph, feeds: Tensors) -> tuple[OpCost, ...]:
        return ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
