"""mlx-lm stores Qwen3.5's gains with the 1 of 1 + w already added, whether or not it quantises."""

from dataclasses import replace

import numpy as np

from sparkport.models.formats.reader import Reader, Shape, Tensor
from sparkport.models.formats.safetensors import Safetensors


def has_whole_gains(plain: Safetensors) -> bool:
    """Tell as mlx-lm does, by the axes of a convolution, which it swaps in the same step."""
    name = next((name for name in plain.names() if name.endswith("linear_attn.conv1d.weight")), None)
    return name is not None and plain.tensor(name).shape[-1] == 1


def is_offset_gain(name: str) -> bool:
    """Return whether transformers adds 1 to this tensor of Qwen3.5."""
    return name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")


def less_one(gain: Tensor) -> Tensor:
    return replace(gain, dtype=np.dtype(np.float32), read=lambda rows: gain.read(rows).astype(np.float32) - 1)


class GainsLessOne:
    """A reader that subtracts the 1 that mlx-lm adds to gains. It looks at the files only once a gain is read."""

    def __init__(self, base: Reader, plain: Safetensors) -> None:
        self.quantised, self.names, self._base, self._plain = base.quantised, base.names, base, plain

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def tensor(self, name: str, shape: Shape) -> Tensor:
        tensor = self._base.tensor(name, shape)
        return less_one(tensor) if is_offset_gain(name) and has_whole_gains(self._plain) else tensor
