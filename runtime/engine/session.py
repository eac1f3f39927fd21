"""One sequence on a back end: its opening on the CPU, and the rest through the engine."""

from collections.abc import Sequence

import numpy as np

from sparkport.runtime.backends.base import EngineLike
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.engine import Rows
from sparkport.runtime.engine.opening import Opener, Opening
from sparkport.runtime.engine.rescoring import head_logits


class Session:
    """`tokens` are those in the cache. Nothing is ever added to them."""

    def __init__(self, bundle: Bundle, engine: EngineLike) -> None:
        self._bundle, self._engine, self._opener = bundle, engine, Opener(bundle)
        self.tokens: list[int] = []
        self._opening = Opening()
        self._checked: Sequence[int] = ()
        self._widest, self._opened, self._latest = engine.widest(), np.empty(0), (np.empty(0), np.empty(0))

    @property
    def room(self) -> int:
        """The most tokens that `check` may be given."""
        settings = self._bundle.settings
        return 1 if self._opens else min(settings.draft or 1, self._widest, settings.context - len(self.tokens))

    def extend(self, tokens: Sequence[int], rows: Rows = "last", prefill: bool = True) -> Array:
        """Add `tokens`. Gives float32 logits [rows, vocab]."""
        known, everything, opened = len(self.tokens), [*self.tokens, *tokens], list[Array]()
        self._bundle.check_fits(len(everything))
        if self._opens:
            self._opening = self._opener(everything)
            self._engine.restart(self._opening.entries)
            opened, known = list(self._opening.logits[known:]), self._opening.tokens
        self.tokens = []  # until the engine has answered, nobody knows what its cache holds
        logits = head_logits(self._bundle, *self._with_inputs(self._engine.forward(everything[known:], rows, prefill)))
        self.tokens = everything
        if not opened or rows == "none" or (rows == "last" and len(logits)):
            return logits
        return np.concatenate([opened if rows == "all" else opened[-1:], logits])

    def check(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Array:
        """The head's codes [tokens, vocab] after each token of a draft, which `accept` must follow.

        `parents` makes it a tree: token i follows token `parents[i]`, which comes before it; the first has -1.
        """
        if self._opens:
            [_], self._checked = tokens, ()
            self._opened = self.extend(tokens)
            return self._bundle.logit_codes(self._opened)
        self._checked, self._latest = tokens, self._with_inputs(self._engine.check(tokens, parents))
        return self._latest[0]

    def accept(self, rows: Sequence[int]) -> None:
        """Keep these tokens of the draft: a path from its first."""
        if self._checked:
            self._engine.accept(rows)
            self.tokens += [self._checked[row] for row in rows]

    def row(self, number: int) -> Array:
        """The logits after one token of the latest draft. Only a row that is sampled from needs more than codes."""
        if not self._checked:
            return np.asarray(self._opened[number])
        codes, x = self._latest
        return np.asarray(head_logits(self._bundle, codes[number : number + 1], x[number : number + 1])[0])

    def mark(self) -> None:
        """Let `rewind` come back here after the sliding windows have moved on."""
        self._engine.mark()

    def rewind(self, length: int) -> None:
        """Shorten the sequence to `length`, or to the nearest length below it that the cache can still give."""
        length = min(length, len(self.tokens))
        del self.tokens[length if length <= self._opening.tokens else self._engine.rewind(length) :]

    def _with_inputs(self, codes: Array) -> tuple[Array, Array]:
        return codes, self._engine.head_inputs() if self._bundle.manifest.head_table else codes[:, :0]

    @property
    def _opens(self) -> bool:
        """Whether the next token may still belong to the opening."""
        return len(self.tokens) <= self._opening.tokens
