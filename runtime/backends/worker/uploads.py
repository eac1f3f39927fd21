"""The files that a host has sent, kept by their hashes, so that none is sent twice."""

import os
import shutil
from pathlib import Path

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import BackendError
from sparkport.runtime.files import cache_entry, file_sha256, key_of, replacing


def held(hashes: list[str]) -> list[int]:
    """Return how many bytes of each file are here, so that a transfer that was cut off can resume."""
    whole = [cache_entry("files", sha256) for sha256 in hashes]
    found = [next(filter(Path.exists, (file, file.with_suffix(".part"))), None) for file in whole]
    return [file.stat().st_size if file else 0 for file in found]


def append(sha256: str, offset: int, data: Array) -> None:
    part = cache_entry("files", f"{sha256}.part")
    try:
        part.touch()
        with part.open("r+b") as file:
            file.seek(offset)
            file.write(data.data)
    except OSError:
        part.unlink(missing_ok=True)  # do not leave the device full
        raise


def assemble(files: dict[str, str]) -> str:
    """Return a folder that holds, under each name, the file with that hash."""
    folder = cache_entry("folders", key_of(sorted(files.items())))
    sources = {name: _finished(name, sha256) for name, sha256 in files.items()}
    if not folder.exists():
        with replacing(folder) as scratch:
            for name, source in sources.items():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(source, scratch / name)
                except OSError:
                    shutil.copyfile(source, scratch / name)
    return folder.as_posix()


def _finished(name: str, sha256: str) -> Path:
    file = cache_entry("files", sha256)
    if not file.exists():
        part = file.with_suffix(".part")
        part.touch()
        if file_sha256(part) != sha256:
            part.unlink()
            raise BackendError(f"{name} was damaged on its way to the device. Run the same command again.")
        part.replace(file)
    return file
