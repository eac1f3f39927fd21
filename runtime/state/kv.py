"""A layer's keys or values, kept as the graphs' own integers: for the whole context, or for a sliding window."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparkport.runtime.bundle.encoding import Array, Encoding
from sparkport.runtime.bundle.signature import Geometry, Port
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.state.base import Allocate, State


class FullCache(State):
    """A KV cache with position k in slot k. Slots past the sequence's end keep their codes, behind the mask."""

    overwrites = False

    def __init__(self, port: Port, encoding: Encoding, geometry: Geometry, allocate: Allocate) -> None:
        assert port.kind
        self._port, self._kind, self._encoding, self._allocate = port, port.kind, encoding, allocate
        self.stages = [port.stage]
        self._longest, self._arrays = geometry, dict[int, Array]()
        self._geometry, self.array = replace(geometry, context=0), np.empty((*port.shape[:2], 0, port.shape[3]))

    def feed(self, step: Step, port: Port) -> Array:
        """Return the array that the step's graph reads, moving the entries to it if that is of another context."""
        if step.key.context != self._geometry.context:
            self._move(step.geometry, step.start)
        return self.array

    def store(self, step: Step, entries: Sequence[Array], rows: Sequence[int]) -> None:
        [new] = entries
        if len(rows) == 1:  # every layer of most passes comes this way, so it is one assignment
            self.array[:, :, step.start % self.array.shape[2]] = new[:, :, rows[0]]
        else:
            self._write(new.take(np.asarray(rows, np.intp), 2), step.start)

    def load(self, entries: Sequence[Array]) -> None:
        self.rewind(entries[0], entries[0].shape[2])

    def snapshot(self, length: int) -> Array:
        """Return a copy of the entries that it holds after `length` tokens, oldest first."""
        if not (count := min(length, self.array.shape[2])):
            return self.array[:, :, :0]
        return self.array.take(np.argsort(self._geometry.positions(self._kind, length))[-count:], 2)

    def rewind(self, snapshot: Array, length: int) -> None:
        """Hold these entries as the last of a sequence of `length` tokens."""
        if length > self._geometry.context:
            self._move(self._longest, 0)
        if snapshot.size:
            self._write(snapshot, length - snapshot.shape[2])

    def has_forgotten(self, length: int) -> bool:
        return length > self._longest.slots(self._kind)

    def _move(self, geometry: Geometry, length: int) -> None:
        slots = geometry.slots(self._kind)
        if slots not in self._arrays:
            shape = (*self._port.shape[:2], slots, self._port.shape[3])
            self._arrays[slots] = self._allocate(shape, np.dtype(self._encoding.dtype))
            self._arrays[slots][...] = self._encoding.zero_point
        entries = self.snapshot(0 if self._arrays[slots] is self.array else length)
        self._geometry, self.array = geometry, self._arrays[slots]
        self.rewind(entries, length if entries.size else 0)

    def _write(self, entries: Array, start: int) -> None:
        self.array[:, :, start : start + entries.shape[2]] = entries


class RingWindow(FullCache):
    """A sliding window with position k in slot k modulo the number of slots."""

    overwrites = True

    def _write(self, entries: Array, start: int) -> None:
        slots, stop = self.array.shape[2], start + entries.shape[2]
        self.array[:, :, np.arange(start, stop)[-slots:] % slots] = entries[:, :, -slots:]


class RolledWindow(FullCache):
    """The newest entry is in the last slot, and the others move up. A graph of one token does that itself."""

    overwrites = True

    def store(self, step: Step, entries: Sequence[Array], rows: Sequence[int]) -> None:
        [new] = entries
        self._write(new if new.shape[2] > step.width else new.take(np.asarray(rows, np.intp), 2), step.start)

    def has_forgotten(self, length: int) -> bool:
        return True

    def _write(self, entries: Array, start: int) -> None:
        count = min(entries.shape[2], slots := self.array.shape[2])
        self.array[:, :, : slots - count] = self.array[:, :, count:]
        self.array[:, :, slots - count :] = entries[:, :, entries.shape[2] - count :]


def new_cache(port: Port, encoding: Encoding, geometry: Geometry, allocate: Allocate = np.empty) -> FullCache:
    """Return the kind of state that a `cache` port reads."""
    kind = FullCache if port.kind == "full" else RolledWindow if geometry.rolls("sw") else RingWindow
    return kind(port, encoding, geometry, allocate)
