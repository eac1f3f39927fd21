"""The reference's results in a file, so that a machine with no torch and no checkpoint can check a bundle."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import safetensors

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import replacing
from sparkport.runtime.schema import Record, check_version

VERSION = 2
BLOCK_ROWS = 128
"""The rows of logits that are in memory at once."""

Arrays = Mapping[str, Array | Iterable[Array]]
"""Arrays by name, each whole or as blocks of rows. They are read in order."""
Head = Callable[[Array], Array]

_KEY = "sparkport_reference"
_AGAIN = "Write it again with --save-reference."
_DTYPES = {"float32": "F32", "int64": "I64", "int32": "I32", "uint8": "U8"}
_ENTRY_BYTES = 160


class Header(Record):
    format_version: int = VERSION
    kind: Literal["eval", "verify"]
    source_sha256: str
    layers: tuple[int, int]
    text: str
    passages: tuple[str, ...] = ()
    """The calibration passages that the text was found to hold."""
    position: int = 0
    unscored: int = 1


class SavedReference:
    """A safetensors file. `logits.I` has the last rows of window I, or else `head` makes them from `hidden.I`."""

    def __init__(self, path: Path, source_sha256: str, layers: tuple[int, int], head: Head | None = None) -> None:
        self.path, self._head = path, head
        with self._open() as file:
            self._names = set(file.keys())
            data = json.loads((file.metadata() or {})[_KEY])
            version = int(data["format_version"])
        check_version(path, version, VERSION)
        self.header = Header.parse(data, str(path), _AGAIN)
        if (self.header.source_sha256, self.header.layers) != (source_sha256, layers):
            raise SparkportError(f"{path} was saved from another model or other layers than this bundle's. {_AGAIN}")

    @classmethod
    def of(cls, path: Path, bundle: Bundle, head: Head | None = None) -> Self:
        return cls(path, bundle.manifest.source.sha256, bundle.settings.layers, head)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Array:
        with self._open(name) as file:
            return np.asarray(file.get_tensor(name))

    @cached_property
    def windows(self) -> Array:
        """The tokens, [windows, positions]."""
        if self.header.kind != "eval":
            raise SparkportError(
                f"{self.path} was saved by `verify`, and holds only one token's logits. Save one with `eval`."
            )
        return self["windows"]

    def rows(self, name: str, start: int, stop: int) -> Array:
        with self._open(name) as file:
            return np.asarray(file.get_slice(name)[start:stop])

    def logits(self, window: int, start: int, stop: int) -> Array:
        """Return the logits at these positions of a window, none of which may be before the header's `unscored`."""
        name = f"{'hidden' if self._head else 'logits'}.{window}"
        with self._open(name) as file:
            left_out = self.windows.shape[1] - file.get_slice(name).get_shape()[0]
        rows = self.rows(name, start - left_out, stop - left_out)
        return self._head(rows) if self._head else rows

    def copy(self, path: Path, more: Arrays) -> None:
        """Write the windows and their logits to a file that needs no model."""
        count, length = self.windows.shape

        def blocks(window: int) -> Iterator[Array]:
            for at in range(self.header.unscored, length, BLOCK_ROWS):
                yield self.logits(window, at, min(at + BLOCK_ROWS, length))

        arrays: Arrays = {"windows": self.windows, **{f"logits.{i}": blocks(i) for i in range(count)}, **more}
        save_reference(path, self.header.replace(format_version=VERSION), arrays)

    @contextmanager
    def _open(self, name: str | None = None) -> Iterator[Any]:
        """Open the file anew for each read, since it is mapped and all that was ever read would count as memory."""
        if name is not None and name not in self:
            raise SparkportError(f"{self.path} has no array {name}. {_AGAIN}")
        try:
            with safetensors.safe_open(self.path, "numpy") as file:
                yield file
        except OSError:
            raise SparkportError(f"Cannot read {self.path}. Check the path.") from None
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise SparkportError(f"{self.path} is not a whole sparkport reference file. {_AGAIN}") from None


def save_reference(path: Path, header: Header, arrays: Arrays) -> None:
    """Write a safetensors file block by block, which the library cannot do. The index is filled in last."""
    index: dict[str, object] = {"__metadata__": {_KEY: header.model_dump_json()}}
    room = (len(json.dumps([index, list(arrays)])) + _ENTRY_BYTES * len(arrays)) // 8 * 8 + 8
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(room.to_bytes(8, "little") + b" " * room)
        origin = file.tell()
        for name, blocks in arrays.items():
            start, rows = file.tell() - origin, 0
            for block in [blocks] if isinstance(blocks, np.ndarray) else blocks:
                file.write(np.ascontiguousarray(block).data)
                rows += len(block)
            shape, offsets = [rows, *block.shape[1:]], [start, file.tell() - origin]
            index[name] = {"dtype": _DTYPES[block.dtype.name], "shape": shape, "data_offsets": offsets}
        file.seek(8)
        file.write(json.dumps(index).encode())
