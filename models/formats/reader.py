"""What every reader offers: tensors by their Hugging Face names, read a range of rows at a time."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import ml_dtypes
import numpy as np

from sparkport.runtime.errors import SparkportError

MAX_TENSOR_ELEMENTS = 1 << 33
FLOATS = (np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32))

_BLOCK_ELEMENTS = 1 << 19

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    dtype: np.dtype
    read: Callable[[range], np.ndarray]
    ingredients: Callable[[range], str] | None = None
    """What to hash in place of rows that are computed, since their last bits differ between machines."""
    matrix: "Tensor | None" = None

    def flat(self) -> "Tensor":
        """Return a stack of matrices, such as a layer's experts, as one matrix whose rows follow one another."""
        return self.matrix or self

    def digest(self, rows: range) -> str:
        """Return the type and the SHA-256 of these rows."""
        if self.ingredients:
            return self.ingredients(rows)
        digest = hashlib.sha256()
        for block in self.blocks(rows):
            digest.update(np.ascontiguousarray(self.read(block)).view(np.uint8).data)
        return f"{self.dtype} {digest.hexdigest()}"

    def blocks(self, rows: range) -> Iterator[range]:
        """Cut `rows` into pieces that fit the processor's cache."""
        step = max(1, _BLOCK_ELEMENTS // max(1, math.prod(self.shape[1:])))
        return (rows[start : start + step] for start in range(0, len(rows), step))


class Reader(Protocol):
    quantised: str | None

    def names(self) -> list[str]: ...

    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str, shape: Shape) -> Tensor:
        """Return a tensor that the store contains. `shape` is what the config expects; the caller compares them."""


def stacked(shape: Shape, matrix: Tensor) -> Tensor:
    """Return the tensor of this shape whose `flat` is `matrix`."""
    if len(shape) <= 2:
        return matrix
    each = math.prod(shape[1:-1])

    def read(rows: range) -> np.ndarray:
        return matrix.read(range(rows.start * each, rows.stop * each)).reshape(len(rows), *shape[1:])

    return Tensor(shape, matrix.dtype, read, matrix=matrix)


def flat_shape(shape: Shape) -> Shape:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape


def file_tensor(path: Path, offset: int, shape: Shape, dtype: np.dtype) -> Tensor:
    """Return a row-major array in a file. It is read and not mapped, since mapped pages would stay resident."""
    if len(shape) > 2:
        return stacked(shape, file_tensor(path, offset, flat_shape(shape), dtype))
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def read(rows: range) -> np.ndarray:
        data = np.empty(len(rows) * row_bytes, np.uint8)
        try:
            with path.open("rb") as file:
                file.seek(offset + rows.start * row_bytes)
                count = file.readinto(data.data)
        except OSError as error:
            raise SparkportError(f"Cannot read {path}: {error.strerror}. Check that it is still there.") from None
        if count != data.size:
            raise truncated(path, offset + rows.stop * row_bytes)
        return data.view(dtype).reshape(len(rows), *shape[1:])

    return Tensor(shape, dtype, read)


def truncated(path: Path, needed: int) -> SparkportError:
    return SparkportError(
        f"{path} is truncated: it has {path.stat().st_size:,} bytes and its header needs {needed:,}. Fetch it again."
    )
