"""The lock by which calls share one cache."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_IDLE_SECONDS = 2.0


class Lease:
    """A lock that a call keeps from step to step, so that two calls do not evict each other's cache at every token.

    A generator may be left unfinished, and must not block the others for ever. So the lease passes on when its own
    thread makes another call, or when it has been idle for a while. It then has to fill the cache again.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owner: object | None = None
        self._thread, self._idle_since = 0, 0.0

    @contextmanager
    def step(self, call: object) -> Iterator[None]:
        with self._changed:
            while seconds := self._seconds_to_wait(call):
                self._changed.wait(seconds)
            self._owner, self._thread = call, threading.get_ident()
            try:
                yield
            finally:
                self._idle_since = time.monotonic()

    def end(self, call: object) -> None:
        with self._changed:
            if self._owner is call:
                self._owner = None
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the lease for a call that has one step."""
        with self.step(call := object()):
            try:
                yield
            finally:
                self.end(call)

    def between_steps(self) -> AbstractContextManager[object]:
        """Lock the back end for a call that leaves the cache alone, and so need not wait for the lease."""
        return self._changed

    def _seconds_to_wait(self, call: object) -> float:
        if self._owner is None or self._owner is call or self._thread == threading.get_ident():
            return 0
        return max(0, self._idle_since + _IDLE_SECONDS - time.monotonic())
