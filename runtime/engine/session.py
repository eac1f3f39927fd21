"""One sequence on a back end: its tokens, and float logits from the engine's codes."""

import copy
from collections.abc import Sequence

import numpy as np

from sparkport.runtime.backends.base import EngineLike
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.engine import Rows
from sparkport.runtime.engine.head import head_logits


def open_session(bundle: Bundle, engine: EngineLike) -> "Session":
    from sparkport.runtime.legacy.session import OpeningSession  # it extends the class below

    return (Session if bundle.manifest.first_token is None else OpeningSession)(bundle, engine)


class Session:
    """One sequence in an engine. `tokens` are exactly those in its cache."""

    def __init__(self, bundle: Bundle, engine: EngineLike) -> None:
        self._bundle, self._engine = bundle, engine
        self.tokens: list[int] = []
        self._checked: Sequence[int] = ()
        self._widest, self._latest = engine.widest(), (np.empty(0), np.empty(0))

    @property
    def room(self) -> int:
        """The most tokens that `check` may be given."""
        settings = self._bundle.settings
        return min(settings.draft or 1, self._widest, settings.context - len(self.tokens))

    def extend(self, tokens: Sequence[int], rows: Rows = "last", prefill: bool = True) -> Array:
        """Add `tokens`, and return float32 logits [rows, vocab]."""
        everything = [*self.tokens, *tokens]
        self._bundle.check_fits(len(everything))
        if not self.tokens:
            self._engine.rewind(0)
        self.tokens = []  # until the engine has answered, nobody knows what its cache holds
        logits = head_logits(self._bundle, *self._with_inputs(self._engine.forward(tokens, rows, prefill)))
        self.tokens = everything
        return logits

    def check(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Array:
        """Return the head's codes [tokens, vocab] after each token of a draft, which `accept` must follow.

        `parents` makes it a tree: token i follows token `parents[i]`, which comes before it; the first has -1.
        """
        if not self.tokens:
            self._engine.rewind(0)
        self._checked, self._latest = tokens, self._with_inputs(self._engine.check(tokens, parents))
        return self._latest[0]

    def accept(self, rows: Sequence[int]) -> None:
        """Keep these tokens of the draft: a path from its first."""
        self._engine.accept(rows)
        self.tokens += [self._checked[row] for row in rows]

    def row(self, number: int) -> Array:
        """Return the logits after one token of the latest draft. Only a row that is sampled from needs them."""
        codes, x = self._latest
        return np.asarray(head_logits(self._bundle, codes[number : number + 1], x[number : number + 1])[0])

    def mark(self) -> None:
        """Let `rewind` come back here after the sliding windows have moved on."""
        self._engine.mark()

    def rewind(self, length: int) -> None:
        """Shorten the sequence to `length`, or to the nearest length below it that the cache can still give."""
        del self.tokens[self._engine.rewind(min(length, len(self.tokens))) :]

    def copy(self) -> "Session":
        """Return a session for a state that the engine has saved or restored."""
        other = copy.copy(self)
        other.tokens, other._latest = self.tokens.copy(), (np.empty(0), np.empty(0))
        return other

    def _with_inputs(self, codes: Array) -> tuple[Array, Array]:
        return codes, self._engine.head_inputs() if self._bundle.manifest.head_table else codes[:, :0]
