"""A lock on a folder that leaves nothing in it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from sparkport.runtime.files import HIDDEN
from sparkport.runtime.progress import note

LOCK = f"{HIDDEN}lock"


@contextmanager
def locked(folder: Path, waiting: str) -> Iterator[None]:
    """Lock `folder` against other processes, showing the message `waiting` if one of them has it."""
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        note(waiting)
        lock.acquire()
    try:
        yield
    finally:
        # Elsewhere the file must go while it is held. Windows removes a file only when nobody has it open.
        if sys.platform == "win32":
            lock.release()
        with suppress(OSError):
            (folder / LOCK).unlink()
        lock.release()
