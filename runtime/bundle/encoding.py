"""How a tensor's values are stored: value = (code - zero_point) * scale."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from sparkport.runtime.schema import Record

Array = NDArray[Any]
Tensors = dict[str, Array]

# Leaves room for a score to be added to a masked entry.
_HALF_LIMIT = 60000.0
_LIMITS = {"uint16": (0, 65535), "int16": (-32768, 32767), "uint8": (0, 255)}


class Encoding(Record):
    dtype: Literal["float32", "float16", "uint16", "int16", "uint8"] = "float32"
    scale: PositiveFloat = 1.0
    zero_point: int = 0

    @property
    def integer(self) -> bool:
        return "int" in self.dtype

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest code of an integer encoding."""
        return _LIMITS[self.dtype]

    @property
    def range(self) -> tuple[float, float]:
        low, high = self.limits
        return (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale

    def encode(self, values: Array) -> Array:
        values = np.asarray(values, np.float32)
        if self.dtype == "float32":
            return values
        if self.dtype == "float16":
            return values.clip(-_HALF_LIMIT, _HALF_LIMIT).astype(np.float16)
        codes = np.rint(values / np.float32(self.scale)) + np.float32(self.zero_point)
        low, high = self.limits
        return np.minimum(np.maximum(codes, np.float32(low)), np.float32(high)).astype(self.dtype)

    def decode(self, codes: Array) -> Array:
        values = codes.astype(np.float32)
        if self.integer:
            values -= np.float32(self.zero_point)
            values *= np.float32(self.scale)
        return values
