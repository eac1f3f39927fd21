"""Write a folder so that it appears whole. Only an earlier result's own files go, and it stays the same folder."""

import json
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import filelock

from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.files import HIDDEN, RECORDS, check_writable, remove, write_text
from sparkport.runtime.locking import LOCK, locked
from sparkport.runtime.progress import note
from sparkport.runtime.text import read_json

_JOURNAL = "moves.json"


class FolderInUse(SparkportError):
    """The system would not let a file be moved, so the folder is as it was."""


class Replaceable(NamedTuple):
    """A kind of folder that can be written again. The JSON file `record` lists all of its files but the `unlisted`."""

    noun: str
    record: str
    unlisted: tuple[str, ...] = ()

    def files(self, folder: Path) -> list[str]:
        """Return the names of its files, the record first, or none if the folder is not of this kind."""
        with suppress(SparkportError):
            data = read_json(folder / self.record)
            if isinstance(data, dict) and data.get("format") == f"sparkport-{self.noun}":
                return [self.record, *self.unlisted, *(data["files"] if isinstance(data.get("files"), dict) else ())]
        return []


def check_destination(out: Path, kind: Replaceable | None = None) -> None:
    """Refuse a folder that holds anything but an earlier result, or what a new volume or a killed run left."""
    check_writable(out / (kind.record if kind else "file"))
    taken = any(entry.name != "lost+found" and not entry.name.startswith(HIDDEN) for entry in out.glob("*"))
    if taken and not (kind and kind.files(out)) and not any((work / _JOURNAL).exists() for work in _work_folders(out)):
        what = f"is not empty and not a {kind.noun}" if kind else "is not empty"
        raise SparkportError(f"{out} {what}, so it is left alone. Name a new folder.")


@contextmanager
def publishing(out: Path, kind: Replaceable | None = None) -> Iterator[Path]:
    """Give an empty folder, whose files go to `out` once the block has ended well."""
    with work_folder(out, kind, resumable=False) as work:
        remove(folder := work / "new")
        folder.mkdir()
        yield folder
        move_in(folder, out, kind, work)


@contextmanager
def work_folder(out: Path, kind: Replaceable | None, resumable: bool) -> Iterator[Path]:
    """Lock the hidden folder in which `out` is made. It has a fixed name, so the next run finds what a kill left."""
    check_destination(out, kind)
    work = _choose_work_folder(out)
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(work / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise SparkportError(f"Another process is writing {out}. Wait for it, or choose another --out.") from None
    keep = False
    try:
        with lock:
            _undo(work, out.resolve())
            check_destination(out, kind)
            yield work
    except BaseException as error:
        bad_input = isinstance(error, SparkportError) and not isinstance(error, BackendError | FolderInUse)
        keep = (resumable and not bad_input) or (work / _JOURNAL).exists()
        raise
    finally:
        if not keep:
            shutil.rmtree(work, ignore_errors=True)  # Windows keeps an old file for as long as it is mapped


def move_in(new: Path, out: Path, kind: Replaceable | None, work: Path) -> None:
    """Make all the moves or none. The old record goes first and the new one comes last, so no mixture ever opens."""
    check_destination(out := out.resolve(), kind)
    if not out.exists():
        new.rename(out)
        return
    with locked(out, f"Waiting for another process that is changing {out}"), _uninterrupted():
        moves = _plan(new, out, kind, work / f"old-{secrets.token_hex(4)}")
        write_text(work / _JOURNAL, json.dumps([[os.path.relpath(path, out) for path in move] for move in moves]))
        try:
            for source, target in moves:
                _move(source, target, out)
        except PermissionError as error:
            raise FolderInUse(
                f"{error.filename} is in use or read-only, so {out} is left as it was. "
                "Close the program that has it open, or choose another --out."
            ) from None
        else:
            (work / _JOURNAL).unlink()
        finally:
            _undo(work, out)


def _plan(new: Path, out: Path, kind: Replaceable | None, aside: Path) -> list[tuple[Path, Path]]:
    names = kind.files(out) if kind else []
    if names and (out / names[0]).read_bytes() != (new / names[0]).read_bytes():
        names += RECORDS
    old = [file for file in (out / name for name in names) if file.parent.resolve().is_relative_to(out)]
    old = [file for file in dict.fromkeys(old) if os.path.lexists(file) and not file.is_dir()]
    old += [path for path in out.glob(f"{HIDDEN}*") if path.name != LOCK and path != aside.parent]
    moves = {file: aside / str(number) for number, file in enumerate(old)}
    files = sorted((f for f in new.rglob("*") if not f.is_dir()), key=lambda f: bool(kind and f == new / kind.record))
    for name in (file.relative_to(new) for file in files):
        above = [out / parent for parent in reversed(name.parents[:-1])]
        path = next((path for path in above if path.is_symlink() or not path.is_dir()), out / name)
        if os.path.lexists(path) and path not in moves:  # a file of the user's own
            spare = (path.with_name(f"{path.name}.{number}.old") for number in count(1))
            moves[path] = next(free for free in spare if not os.path.lexists(free))
            note(f"The name {path} is needed for the output, so the file that was there is now {moves[path].name}.")
        moves[new / name] = out / name
    return list(moves.items())


def _undo(work: Path, out: Path) -> None:
    """Take back the moves of the journal, if there is one, as far as they were made."""
    if (journal := work / _JOURNAL).exists():
        for move in reversed(read_json(journal)):
            source, target = (Path(os.path.normpath(out / name)) for name in move)
            if os.path.lexists(target) and not os.path.lexists(source):
                _move(target, source, out)
        journal.unlink()


def _move(source: Path, target: Path, out: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
    finally:
        for parent in (parent for parent in (*source.parents, *target.parents) if out in parent.parents):
            with suppress(OSError):  # unless it is empty
                parent.rmdir()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM until the block ends."""
    with ExitStack() as late, ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            usual = signal.signal(number, lambda caught, _: late.callback(signal.raise_signal, caught))
            handlers.callback(signal.signal, number, usual)
        yield


def _work_folders(out: Path) -> tuple[Path, Path]:
    out = out.resolve()
    return out.parent / f".{out.name}.partial", out / f"{HIDDEN}partial"


def _choose_work_folder(out: Path) -> Path:
    """Return a work folder beside `out`, or inside it if files cannot be moved in from there, as with a mount point."""
    beside, inside = _work_folders(out)
    probe = beside.with_name(f"{HIDDEN}{secrets.token_hex(4)}")
    try:
        if out.exists():
            probe.touch()
            probe.rename(out / probe.name).unlink()
    except OSError:
        with suppress(OSError):
            probe.unlink()
        return inside
    return beside
