"""Progress and notices, on standard error."""

import sys
import time
from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from sparkport.runtime.terminal import printable

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_WARNINGS = 600
# One for all bars, so that they can nest. It follows sys.stderr.
_console = Console(stderr=True)
_warned: dict[str, tuple[object, float]] = {}


def note(message: str) -> None:
    """Print a message on standard error. One that starts with "Warning" is dropped if it was printed just before."""
    if message.startswith("Warning"):
        stream, warned_at = _warned.get(message, (None, 0.0))
        if stream is _console.file and time.monotonic() - warned_at < _SECONDS_BETWEEN_WARNINGS:
            return
        _warned[message] = _console.file, time.monotonic()
    print(printable(message), file=sys.stderr, flush=True)


def track(items: Collection[T], what: str) -> Iterator[T]:
    """Iterate under a progress bar with the elapsed and remaining time; in a log, with a plain line now and then."""
    return _with_bar(items, what) if _console.file.isatty() else _with_lines(items, what)


def _with_bar(items: Collection[T], what: str) -> Iterator[T]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(20), _StatusColumn()
    with Progress(*columns, console=_console, transient=True, redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(printable(what), total=len(items), last_step=0.0)
        for item in items:
            yield item
            bar.update(task, advance=1, last_step=bar.tasks[0].elapsed)


def _with_lines(items: Collection[T], what: str) -> Iterator[T]:
    started = last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last > _SECONDS_BETWEEN_LINES:
            note(f"{what}: {_status(done, len(items), now - started, now - started)}")
            last = now


class _StatusColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(_status(int(task.completed), int(task.total or 0), task.elapsed or 0, task.fields["last_step"]))


def _status(done: int, total: int, elapsed: float, last_step: float) -> str:
    """Describe the progress so far. `last_step` is the elapsed time at which the latest item was done."""
    status = f"{done} of {total}, {timedelta(seconds=round(elapsed))} elapsed"
    if not 0 < done < total:
        return status
    return f"{status}, about {timedelta(seconds=round(max(0, last_step / done * total - elapsed)))} left"
