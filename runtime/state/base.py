"""What every kind of state can do."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.signature import Port
from sparkport.runtime.engine.steps import Step

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]


class State(Protocol):
    """The state that a layer keeps between steps.

    Entries are in the graphs' own encodings, with a row for each token on their last axis but one.
    """

    stages: Sequence[str]
    """The stages whose entries it is made from."""
    overwrites: bool
    """Whether newer tokens can take the place of older ones, so that going back may need a snapshot."""

    def feed(self, step: Step, port: Port) -> Array: ...

    def store(self, step: Step, entries: Sequence[Array], rows: Sequence[int]) -> None:
        """Keep these rows of the step's new entries."""

    def load(self, entries: Sequence[Array]) -> None:
        """Become the state of a sequence that has these entries from position 0 on."""

    def snapshot(self, length: int) -> Array:
        """Return a copy of what it holds after `length` tokens."""

    def rewind(self, snapshot: Array, length: int) -> None: ...

    def has_forgotten(self, length: int) -> bool:
        """Return whether a sequence of `length` tokens can no longer be shortened by the mask alone."""
