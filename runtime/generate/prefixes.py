"""The caches of a few earlier prompts, so that one chat's request does not cost another its prefix."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from sparkport.runtime.backends.base import EngineLike
from sparkport.runtime.engine.session import Session

MAX_SAVED, MAX_BYTES = 8, 512 * 2**20


@dataclass(frozen=True, eq=False)
class _Saved:
    key: int
    session: Session
    settled: int
    bytes: int


class PrefixCache:
    """The engine's current sequence, `session`, and saved copies of earlier ones, the least recent first."""

    def __init__(self, session: Session, engine: EngineLike) -> None:
        self.session, self._engine = session, engine
        self._settled, self._saved, self._keys = 0, list[_Saved](), itertools.count()

    def rewind_to(self, tokens: Sequence[int], settled: int = 0) -> None:
        """Have the session hold as much of `tokens` as any cache has.

        The next prompt of the same chat is expected to repeat `settled` of them. One that does takes its place, and
        any other leaves a copy of it behind.
        """
        shared = shared_length(self.session.tokens, tokens)
        best = max(self._saved, key=lambda saved: shared_length(saved.session.tokens, tokens), default=None)
        better = best if best and shared_length(best.session.tokens, tokens) > shared else None
        if shared < self._settled <= len(self.session.tokens):
            self._save(sparing=better)
        if better:
            self._engine.restore(better.key)
            self.session, shared = better.session.copy(), shared_length(better.session.tokens, tokens)
            if shared >= better.settled:
                self._forget(better)
        self._settled = min(settled, len(tokens))
        self.session.rewind(shared)

    def _save(self, sparing: _Saved | None) -> None:
        size, others = self._engine.state_bytes(), [saved for saved in self._saved if saved is not sparing]
        if size + (sparing.bytes if sparing else 0) > MAX_BYTES:
            return
        while len(self._saved) >= MAX_SAVED or size + sum(saved.bytes for saved in self._saved) > MAX_BYTES:
            self._forget(others.pop(0))
        self._engine.save(key := next(self._keys))
        self._saved.append(_Saved(key, self.session.copy(), self._settled, size))

    def _forget(self, saved: _Saved) -> None:
        self._saved.remove(saved)
        self._engine.forget(saved.key)


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
