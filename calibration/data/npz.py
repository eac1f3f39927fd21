"""Read an npz file a sample at a time, believing no header further than the archive bears it out."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import SparkportError

MAX_ARRAY_BYTES = 1 << 36
_AGAIN = "Write it again with `sparkport capture` or numpy.savez."


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype


class Npz:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._archive() as archive:
            self.keys = {name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")}

    def shape(self, key: str) -> tuple[int, ...]:
        with self._archive() as archive, archive.open(f"{key}.npy") as member:
            return self._header(archive, key, member).shape

    def samples(self, key: str, shape: tuple[int, ...]) -> Iterator[Array]:
        """Yield the array as float32 pieces of `shape`, along its first axis if it has one more."""
        with self._archive() as archive, archive.open(f"{key}.npy") as member:
            header = self._header(archive, key, member)
            if header.fortran:
                whole = np.frombuffer(member.read(), header.dtype).reshape(header.shape, order="F")
                yield from whole.astype(np.float32).reshape(-1, *shape)
                return
            for _ in range(prod(header.shape) // prod(shape)):
                data = member.read(prod(shape) * header.dtype.itemsize)
                with np.errstate(over="ignore"):
                    values = np.frombuffer(data, header.dtype).astype(np.float32)
                yield values.reshape(shape)

    def _header(self, archive: zipfile.ZipFile, key: str, member: IO[bytes]) -> Header:
        major, _ = np.lib.format.read_magic(member)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        header = Header(*read(member))
        if header.dtype.kind not in "fiu":
            raise SparkportError(f"{key} in {self.path} holds {header.dtype}, not numbers. {_AGAIN}")
        claimed = prod(header.shape) * header.dtype.itemsize
        if claimed > MAX_ARRAY_BYTES:
            raise SparkportError(f"{key} in {self.path} claims {claimed} bytes, over the limit of 64 GiB. {_AGAIN}")
        if claimed != archive.getinfo(f"{key}.npy").file_size - member.tell():
            raise SparkportError(f"{key} in {self.path} is not as long as its header says. {_AGAIN}")
        return header

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        if not self.path.is_file():
            raise SparkportError(f"There is no file {self.path}. Check the path.")
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, SyntaxError) as error:
            raise SparkportError(f"{self.path} is not a whole npz file ({error}). {_AGAIN}") from None
