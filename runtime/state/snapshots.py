"""Copies of a sequence's state, to come back to."""

from collections.abc import Iterable

from sparkport.runtime.state.base import State


class Snapshot:
    """A copy of what these states hold after `length` tokens."""

    def __init__(self, states: Iterable[State], length: int) -> None:
        self.length, self._copies = length, [(state, state.snapshot(length)) for state in states]

    @property
    def bytes(self) -> int:
        return sum(copy.nbytes for _, copy in self._copies)

    def restore(self) -> None:
        for state, copy in self._copies:
            state.rewind(copy, self.length)
