"""One sequence's KV cache on one slice, kept as the graphs' own integers."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Encoding, Tensors
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.bundle.signature import Signature
from sparkport.runtime.bundle.spec import Kind, Rope
from sparkport.runtime.generate.cache import MASKED, visible_keys, write_entries
from sparkport.runtime.generate.rotary import rotary_tables

_BLOCK = 64


@dataclass
class Step:
    """`count` tokens at position `start`, through the graphs of one key; the rest of their rows is padding."""

    bundle: Bundle
    key: GraphKey
    start: int
    count: int
    _tables: dict[Kind, Tensors] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return self.key.tokens

    def tables(self, part: Slice, kind: Kind) -> Tensors:
        # All slices share them: cos and sin have one encoding, and a mask holds only the two extreme codes.
        if kind not in self._tables:
            bundle, (block, row) = self.bundle, divmod(self.start, _BLOCK)
            cos, sin, mask = f"cos_{kind}", f"sin_{kind}", f"mask_{kind}"
            angles = _rotary_codes(bundle.spec.rope[kind], bundle.encoding(part, cos), block, self.width)
            visible = visible_keys(bundle.geometry, kind, self.start, self.width)
            self._tables[kind] = {
                cos: angles[0][:, :, row : row + self.width],
                sin: angles[1][:, :, row : row + self.width],
                mask: np.where(visible, *_mask_codes(bundle.encoding(part, mask))),
            }
        return self._tables[kind]

    def pad(self, x: Array) -> Array:
        return x if x.shape[1] == self.width else np.pad(x, ((0, 0), (0, self.width - x.shape[1]), (0, 0)), "edge")


@lru_cache(16)
def _rotary_codes(rope: Rope, encoding: Encoding, block: int, width: int) -> list[Array]:
    """For every step that starts in a block of positions, so that a decoded token only takes a row."""
    return [encoding.encode(table) for table in rotary_tables(rope, block * _BLOCK + np.arange(_BLOCK + width))]


@lru_cache(16)
def _mask_codes(encoding: Encoding) -> tuple[Array, ...]:
    return tuple(encoding.encode(np.array([0, MASKED])))


def plan_steps(bundle: Bundle, start: int, count: int, *, prefill: bool = True) -> list[Step]:
    """Cut `count` tokens into steps, each through the narrowest graph that takes it."""
    keys = sorted(bundle.keys.values())[: None if prefill else 1]
    steps = []
    for at in range(start, start + count, keys[-1].tokens):
        tokens = min(keys[-1].tokens, start + count - at)
        steps.append(Step(bundle, next(key for key in keys if key.tokens >= tokens), at, tokens))
    return steps


class SliceState:
    def __init__(self, bundle: Bundle, part: Slice) -> None:
        self.bundle, self.part = bundle, part
        self.kinds = Signature(bundle.geometry, part.layer_range).kinds
        self.cache: Tensors = {}
        self._writes: list[tuple[str, Array, bool]] = []
        ports = part.graphs["decode"].inputs
        for index, layer in enumerate(part.layer_range):
            for side in "kv":
                port = ports[f"{side}_cache_{index}"]
                encoding = bundle.encoding(part, port.stage)
                cache = self.cache[f"{side}_cache_{index}"] = np.full(port.shape, encoding.zero_point, encoding.dtype)
                self._writes.append((f"{side}_new_{index}", cache, bundle.geometry.rolls(bundle.spec.kinds[layer])))
        self.reset()

    def reset(self) -> None:
        """Go back to holding the fixed first token alone. Other slots keep their codes, behind the mask."""
        if self.bundle.manifest.first_token is not None:
            for layer in self.part.layer_range:
                first = (self.bundle.table(self.part, f"layer{layer}.first_{side}") for side in "kv")
                self.load(layer, *first)

    def load(self, layer: int, keys: Array, values: Array) -> None:
        """Take a layer's keys and values [heads, positions from 0, size], in the checkpoint's basis."""
        roll = self.bundle.geometry.rolls(self.bundle.spec.kinds[layer])
        for side, entries in (("k", keys), ("v", values)):
            codes = self.bundle.to_graph(self.part, f"layer{layer}.{side}_cache", entries[None])
            write_entries(self.cache[f"{side}_cache_{layer - self.part.layers[0]}"], codes, 0, roll=roll)

    def feeds(self, step: Step, x: Array) -> Tensors:
        feeds = {"x": step.pad(x)}
        for kind in self.kinds:
            feeds |= step.tables(self.part, kind)
        return feeds | self.cache

    def store(self, step: Step, outputs: Tensors, count: int) -> None:
        """Keep the keys and values of the step's first `count` tokens."""
        for name, cache, roll in self._writes:
            if step.width > 1:
                write_entries(cache, outputs[name][:, :, :count], step.start, roll=roll)
            elif roll:
                cache[...] = outputs[name]
            else:  # every layer of every decoded token comes this way, so it is one assignment
                slot = step.start % cache.shape[2]
                cache[:, :, slot : slot + 1] = outputs[name]
