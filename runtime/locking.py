"""A lock on a folder that leaves nothing in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from sparkport.runtime.files import HIDDEN
from sparkport.runtime.progress import note


@contextmanager
def locked(folder: Path, waiting: str) -> Iterator[None]:
    """Be the one process that changes `folder`. `waiting` is shown if another has it."""
    file = folder / f"{HIDDEN}lock"
    while True:
        with file.open("ab") as opened:
            lock = filelock.FileLock(file)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                note(waiting)
                lock.acquire()
            try:
                # Its last holder removed the file, so the one that was waited for may no longer be the lock.
                if file.exists() and os.path.samestat(os.fstat(opened.fileno()), file.stat()):
                    try:
                        yield
                    finally:
                        with suppress(OSError):
                            file.unlink()
                    return
            finally:
                lock.release()
