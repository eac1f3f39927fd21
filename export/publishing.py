"""Put a finished bundle in its place. Only the old bundle's own files go, so the folder stays the same folder."""

import itertools
import os
import secrets
from contextlib import suppress
from pathlib import Path

from sparkport.runtime.bundle.bundle import MANIFEST, is_bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import HIDDEN, RECORDS, check_writable, is_empty, remove
from sparkport.runtime.locking import locked
from sparkport.runtime.progress import note
from sparkport.runtime.text import read_json

READY = "ready"
"""In a work folder, a whole bundle that is on its way to its place."""


def check_destination(out: Path) -> None:
    check_writable(out / MANIFEST)
    if out.exists() and not (is_bundle(out) or is_empty(out) or any((f / READY).exists() for f in _work_folders(out))):
        raise SparkportError(f"{out} exists and is not a bundle, so it is left alone. Choose another --out.")


def work_folder(out: Path) -> Path:
    """Beside `out`; or inside it, if files cannot be moved in from there, as with a mount point."""
    beside, inside = _work_folders(out)
    probe = f"{HIDDEN}{secrets.token_hex(4)}"
    if out.exists():
        try:
            (out.parent / probe).touch()
            (out.parent / probe).rename(out / probe).unlink()
        except OSError:
            with suppress(OSError):
                (out.parent / probe).unlink()
            return inside
    return beside


def move_in(ready: Path, out: Path) -> None:
    """If this is cut short, calling it again finishes it: the old manifest goes last, and the new one comes last."""
    if not out.exists():
        ready.rename(out)
        return
    with locked(out, f"Waiting for another process that is changing {out}"):
        if (ready / MANIFEST).exists() and is_bundle(out):
            _remove_bundle(out, same=(ready / MANIFEST).read_bytes() == (out / MANIFEST).read_bytes())
        files = [path for path in ready.rglob("*") if not path.is_dir()]
        for file in sorted(files, key=lambda file: file == ready / MANIFEST):
            target = out / file.relative_to(ready)
            _make_way(target, out)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
    remove(ready)


def _work_folders(out: Path) -> tuple[Path, Path]:
    out = out.resolve()
    return out.parent / f".{out.name}.partial", out / f"{HIDDEN}partial"


def _remove_bundle(folder: Path, same: bool) -> None:
    """What was recorded about it goes too, unless the new one is the `same`."""
    listed = read_json(folder / MANIFEST).get("files")
    for name in [*(() if same else RECORDS), *(listed if isinstance(listed, dict) else ()), MANIFEST]:
        file = folder / name
        if (parent := file.parent.resolve()).is_relative_to(folder) and not file.is_dir():
            file.unlink(missing_ok=True)
            with suppress(OSError):
                while parent != folder:
                    parent.rmdir()
                    parent = parent.parent


def _make_way(target: Path, out: Path) -> None:
    """Whatever has the name of a new file, or of a folder above it, is the user's own."""
    folders = [path for path in target.parents if out in path.parents and (path.is_symlink() or not path.is_dir())]
    for path in [*reversed(folders), target]:
        if os.path.lexists(path):
            names = (path.with_name(f"{path.name}.{number}.old") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not os.path.lexists(name)))
            note(f"The bundle needs the name {path}. What had it is now {kept.name}.")
