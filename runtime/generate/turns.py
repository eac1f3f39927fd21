"""Calls that share one cache take turns."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 2.0


class Turns:
    """A call keeps its turn from step to step, so that two do not evict each other at every token.

    A generator may be left unfinished, and must not block the others for ever. So its turn passes on when its own
    thread makes another call, or when it has been idle for a while. It then has to fill the cache again.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: object | None = None
        self._thread, self._idle_since = 0, 0.0

    @contextmanager
    def step(self, call: object) -> Iterator[None]:
        with self._changed:
            while seconds := self._seconds_to_wait(call):
                self._changed.wait(seconds)
            self._holder, self._thread = call, threading.get_ident()
            try:
                yield
            finally:
                self._idle_since = time.monotonic()

    def end(self, call: object) -> None:
        with self._changed:
            if self._holder is call:
                self._holder = None
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A call of one step."""
        with self.step(call := object()):
            try:
                yield
            finally:
                self.end(call)

    def _seconds_to_wait(self, call: object) -> float:
        if self._holder is None or self._holder is call or self._thread == threading.get_ident():
            return 0
        return max(0, self._idle_since + _PATIENCE_SECONDS - time.monotonic())
