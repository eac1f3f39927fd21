"""Hashes of files, the user's cache folder, and files that appear whole or not at all."""

import errno
import hashlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sparkport.runtime.errors import SparkportError

PACKAGE = Path(__file__).parents[1]
"""The folder that holds `runtime`, `export` and the others. In a clone without links, that is the clone itself."""
INIT = Path(str(sys.modules["sparkport"].__file__))
HIDDEN = ".sparkport-"
"""The prefix of the names of unfinished files and folders."""
VALIDATION = "validation.json"
RECORDS = (VALIDATION, "estimate.json")
"""The files in which commands keep their results about a bundle, inside its folder."""
CACHE_BYTES = 16 << 30
_IN_USE_SECONDS = 3600


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def key_of(*parts: object) -> str:
    """Return a hash of `parts`, each of which must have a complete and stable repr."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def check_writable(path: Path) -> None:
    """Refuse, before long work, a file that could not be written at the end of it."""
    if path.exists() and not path.is_file():
        raise SparkportError(
            f"{path} is a {'folder' if path.is_dir() else 'device'}. Give the name of a file to write."
        )
    parent = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise SparkportError(f"Cannot write {path}: {parent} is not a writable folder. Choose another place.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path that is renamed to `path` once the block has ended well. See also `publishing`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{HIDDEN}{secrets.token_hex(4)}{path.suffix}")
    try:
        yield scratch
        try:
            scratch.replace(path)
        except OSError as error:
            if error.errno != errno.EBUSY or not scratch.is_file():
                raise
            shutil.copyfile(scratch, path)  # a file that is mounted by itself, as Docker does
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def cache_entry(kind: str, name: str) -> Path:
    """Return a path in the user's cache. Making room for a new entry drops those that were unused longest."""
    home = os.environ.get("LOCALAPPDATA") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("SPARKPORT_CACHE") or Path(home) / "sparkport").expanduser().absolute() / kind
    folder.mkdir(parents=True, exist_ok=True)
    entry = folder / name
    if entry.exists():
        os.utime(entry)
    else:
        with suppress(OSError):  # another process may be making room too
            _trim(folder)
    return entry


def _trim(folder: Path) -> None:
    total = 0
    for entry in sorted(folder.iterdir(), key=lambda entry: -entry.stat().st_mtime):
        total += sum(file.stat().st_size for file in (entry.iterdir() if entry.is_dir() else [entry]))
        if total > CACHE_BYTES and time.time() - entry.stat().st_mtime > _IN_USE_SECONDS:
            remove(entry)


def child_environment() -> dict[str, str]:
    """Return an environment in which `python -P -m sparkport...` runs this very copy of sparkport."""
    paths = filter(None, [str(INIT.parents[1]), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8"}
