"""What MLX and compressed-tensors share: modules stored as integer codes and scales, among plain tensors."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from sparkport.models.formats.reader import FLOATS, Shape, Tensor, stacked
from sparkport.models.formats.safetensors import Safetensors
from sparkport.runtime.errors import SparkportError


class PackedReader(ABC):
    quantised: str | None
    scales: ClassVar[str]
    """The parameter whose presence marks a module as quantised."""
    companions: ClassVar[tuple[str, ...]]
    """The other parameters that such a module may have."""

    def __init__(self, plain: Safetensors, where: str) -> None:
        self.plain = plain
        self.where = where

    @abstractmethod
    def decoded(self, module: str, shape: Shape) -> Tensor:
        """Return a quantised module's weight as one float32 matrix, equal to what the format's own library decodes."""

    @abstractmethod
    def departure(self, module: str, shape: Shape) -> str | None:
        """Say how a readable module differs from what the config declares for it, if it does."""

    def is_packed(self, name: str) -> bool:
        module, _, parameter = name.rpartition(".")
        return parameter == "weight" and f"{module}.{self.scales}" in self.plain

    def names(self) -> list[str]:
        stored = (name.rpartition(".") for name in self.plain.names())
        parts = (self.scales, *self.companions)
        return list(dict.fromkeys(module + dot + ("weight" if last in parts else last) for module, dot, last in stored))

    def __contains__(self, name: str) -> bool:
        return name in self.plain or self.is_packed(name)

    def tensor(self, name: str, shape: Shape) -> Tensor:
        if not self.is_packed(name):
            return self.plain.tensor(name)
        if len(shape) not in (2, 3):
            raise self.malformed(name, "has scales but is not a matrix")
        return stacked(shape, self.decoded(name.removesuffix(".weight"), shape))

    def part(self, name: str, shape: Shape, *dtypes: type) -> Tensor:
        """Return one stored tensor of a module, which must be of these types or else of a float type."""
        tensor = self.plain.tensor(name)
        if tensor.shape != shape or tensor.dtype not in (dtypes or FLOATS):
            needed = " or ".join(np.dtype(dtype).name for dtype in dtypes) or "floats"
            raise self.malformed(
                name, f"is {tensor.dtype} {list(tensor.shape)}, but the config needs {needed} {list(shape)}"
            )
        return tensor.flat()

    def malformed(self, name: str, fault: str) -> SparkportError:
        return SparkportError(f"{name} in {self.where} {fault}. Check that the config belongs to these weights.")


def unpack(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Return the first `count` unsigned codes of each row of 32-bit words, lowest bits first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data[:, :count]
    if bits == 4:
        return np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)[:, :count]
    stream = np.unpackbits(data, axis=1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(len(data), count, bits), axis=-1, bitorder="little")[..., 0]


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round to the type of the scales, in which both libraries compute."""
    return values.astype(dtype, copy=False).astype(np.float32, copy=False)
