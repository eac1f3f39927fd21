"""A session whose first tokens go through the `Opener`, and only the rest through the engine."""

from collections.abc import Sequence

import numpy as np

from sparkport.runtime.backends.base import EngineLike
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.engine import Rows
from sparkport.runtime.engine.session import Session
from sparkport.runtime.legacy.opening import Opener, Opening


class OpeningSession(Session):
    def __init__(self, bundle: Bundle, engine: EngineLike) -> None:
        super().__init__(bundle, engine)
        self._opener, self._opening, self._opened = Opener(bundle), Opening(), np.empty(0)

    @property
    def room(self) -> int:
        return 1 if self._opens else super().room

    def extend(self, tokens: Sequence[int], rows: Rows = "last", prefill: bool = True) -> Array:
        if not self._opens:
            return super().extend(tokens, rows, prefill)
        known, everything = len(self.tokens), [*self.tokens, *tokens]
        self._bundle.check_fits(len(everything))
        self._opening = opening = self._opener(everything)
        self._engine.restart(opening.entries)
        self.tokens, opened = everything[: opening.tokens], opening.logits[known:]
        logits = super().extend(everything[opening.tokens :], rows, prefill)
        if not opened or rows == "none" or (rows == "last" and len(logits)):
            return logits
        return np.concatenate([opened if rows == "all" else opened[-1:], logits])

    def check(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Array:
        if not self._opens:
            return super().check(tokens, parents)
        [_], self._checked = tokens, ()
        self._opened = self.extend(tokens)
        return self._bundle.to_graph(self._bundle.manifest.slices[-1], "logits", self._opened)

    def accept(self, rows: Sequence[int]) -> None:
        if self._checked:
            super().accept(rows)

    def row(self, number: int) -> Array:
        return super().row(number) if self._checked else np.asarray(self._opened[number])

    def rewind(self, length: int) -> None:
        super().rewind(length)
        del self.tokens[length:]

    @property
    def _opens(self) -> bool:
        """Whether the next token may still belong to the opening."""
        return len(self.tokens) <= self._opening.tokens
