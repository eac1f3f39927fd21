"""The metadata and tensor table of a GGUF file.

`gguf.GGUFReader` maps the file, makes an array of every token and trusts every count, so the header is read here.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from sparkport.models.formats.reader import MAX_TENSOR_ELEMENTS, Shape, truncated
from sparkport.runtime.errors import SparkportError

MAX_ENTRIES = 1 << 16
MAX_ARRAY = 1 << 23
MAX_HEADER_BYTES = 1 << 28


@dataclass(frozen=True)
class Entry:
    path: Path
    offset: int
    shape: Shape
    kind: GGMLQuantizationType

    @property
    def byte_shape(self) -> Shape:
        block, size = GGML_QUANT_SIZES[self.kind]
        return (*self.shape[:-1], self.shape[-1] // block * size)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Entry]


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        cursor = _Cursor(path, file)
        if cursor.take(4) != b"GGUF":
            raise SparkportError(f"{path} is not a GGUF file. Fetch it again.")
        if cursor.number("<I") not in (2, 3):
            raise SparkportError(f"{path} is not little-endian GGUF of version 2 or 3. Convert the model again.")
        tensor_count, key_count = cursor.count(MAX_ENTRIES, "tensors"), cursor.count(MAX_ENTRIES, "keys")
        metadata = {cursor.text(): cursor.value(cursor.number("<I")) for _ in range(key_count)}
        table = {cursor.text(): (cursor.shape(), cursor.number("<I"), cursor.number("<Q")) for _ in range(tensor_count)}
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or len(table) != tensor_count:
        raise cursor.damaged("a bad alignment or a repeated tensor")
    start = -(-cursor.position // alignment) * alignment
    tensors = {}
    for name, (shape, kind, offset) in table.items():
        if kind not in GGML_QUANT_SIZES:
            raise SparkportError(f"{path} stores {name!r} in the unknown type {kind}. Upgrade the gguf package.")
        tensors[name] = Entry(path, start + offset, shape, GGMLQuantizationType(kind))
        if offset % alignment or shape[-1] % GGML_QUANT_SIZES[tensors[name].kind][0]:
            raise cursor.damaged(f"{name!r} is not aligned")
    end = 0
    for entry in sorted(tensors.values(), key=lambda entry: entry.offset):
        if entry.offset < end:
            raise cursor.damaged("its tensors overlap")
        end = entry.offset + math.prod(entry.byte_shape)
    if end > cursor.size:
        raise truncated(path, end)
    return Header(metadata, tensors)


class _Cursor:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.size = path.stat().st_size
        self.position = 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged("it claims more than the limit of 256 MiB")
        if self.position > self.size:
            raise truncated(self._path, self.position)
        return self._file.read(count)

    def number(self, form: str) -> int:
        return struct.unpack(form, self.take(struct.calcsize(form)))[0]

    def count(self, limit: int, what: str, form: str = "<Q") -> int:
        count = self.number(form)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}, over the limit of {limit:,}")
        return count

    def text(self) -> str:
        return self.take(self.number("<Q")).decode(errors="replace")

    def shape(self) -> Shape:
        """Read a shape, which GGUF lists with the innermost dimension first."""
        shape = tuple(reversed([self.number("<Q") for _ in range(self.count(4, "dimensions", "<I"))])) or (1,)
        if math.prod(shape) > MAX_TENSOR_ELEMENTS:
            raise self.damaged(f"it claims a tensor of shape {list(shape)}, over the limit of 2^33 values")
        return shape

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.ARRAY:
            return self._values(self.number("<I"), self.count(MAX_ARRAY, "items in an array"))
        (value,) = self._values(kind, 1)
        # The shortest decimal of a float32, so that an epsilon of 1e-05 is the one that the config had.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise self.damaged(f"it has a value of the unsupported type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def damaged(self, why: str) -> SparkportError:
        return SparkportError(f"{self._path} has a damaged header: {why}. Fetch it again.")
