"""Progress and notices, on standard error."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track as _bar

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 10


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def track(items: Collection[T], what: str) -> Iterator[T]:
    """Iterate under a progress bar; in a log, with a plain line now and then."""
    if sys.stderr.isatty():
        yield from _bar(items, what, console=Console(stderr=True), transient=True)
        return
    last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            note(f"{what}: {done} of {len(items)}")
            last = time.monotonic()
