"""What a sequence's slices take besides the stream: side inputs, and the K and V that an earlier slice shares."""

from collections.abc import Sequence

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.signature import side_stage


class ExtraInputs:
    """The side inputs and shared K and V that slices read, by stage.

    They are in the checkpoint's basis, with their positions on the last axis but one.
    """

    def __init__(self, *, whole: bool = True) -> None:
        """Keep the `whole` sequence's values, as slice-by-slice work needs, or else only the latest step's."""
        self._whole, self._runs = whole, dict[str, tuple[int, Array]]()

    def put(self, stage: str, start: int, values: Array) -> None:
        first, held = self._runs.get(stage, (start, values))
        if self._whole and first < start <= first + held.shape[-2]:
            start, values = first, np.concatenate([held[..., : start - first, :], values], axis=-2)
        self._runs[stage] = start, values

    def put_sides(self, start: int, sides: Array) -> None:
        """Take every layer's side input from one array [tokens, layers, side]."""
        for layer in range(sides.shape[1]):
            self.put(side_stage(layer), start, sides[:, layer])

    def put_tokens(self, bundle: Bundle, start: int, tokens: Sequence[int]) -> "ExtraInputs":
        if bundle.spec.side:
            self.put_sides(start, bundle.side_inputs(tokens))
        return self

    def get(self, stage: str, start: int, count: int) -> Array:
        first, held = self._runs[stage]
        return held[..., start - first : start - first + count, :]
