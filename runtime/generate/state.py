"""One sequence's KV cache on one slice, kept as the graphs' own integers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Encoding, Tensors
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.bundle.signature import Signature
from sparkport.runtime.bundle.spec import Kind, Rope
from sparkport.runtime.generate.cache import MASKED, ancestry, visible_keys, write_entries
from sparkport.runtime.generate.rotary import rotary_tables

_BLOCK = 64


@dataclass
class Step:
    """`count` tokens at position `start`, through the graphs of one key; the rest of their rows is padding."""

    bundle: Bundle
    key: GraphKey
    start: int
    count: int
    parents: Sequence[int] | None = None
    """For a tree of tokens, the row that each follows."""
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
            follows = None if self.parents is None else ancestry(self.parents, self.width)
            rows = slice(row, row + self.width) if follows is None else row + follows.sum(1) - 1
            visible = visible_keys(bundle.geometry, kind, self.start, self.width, follows)
            self._tables[kind] = {
                cos: angles[0][:, :, rows],
                sin: angles[1][:, :, rows],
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


def stored_entries(bundle: Bundle, part: Slice) -> Tensors:
    """The stored first token's K and V in a slice, by stage."""
    layers = part.layer_range if bundle.manifest.first_token is not None else ()
    return {f"layer{i}.{side}_cache": bundle.table(part, f"layer{i}.first_{side}") for i in layers for side in "kv"}


class SliceState:
    def __init__(self, bundle: Bundle, part: Slice, opening: Tensors | None = None) -> None:
        """It starts with the entries of an `opening`: by default the stored first token's."""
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
        self.restart(stored_entries(bundle, part) if opening is None else opening)

    def restart(self, opening: Tensors) -> None:
        """Hold these entries alone. Other slots keep their codes, behind the mask."""
        for layer in self.part.layer_range if opening else ():
            self.load(layer, *(opening[f"layer{layer}.{side}_cache"] for side in "kv"))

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

    def store(self, step: Step, outputs: Tensors, rows: int | Sequence[int]) -> None:
        """Keep the keys and values of these rows of the step, or of its first so many."""
        kept = slice(rows) if isinstance(rows, int) else list(rows)
        for name, cache, roll in self._writes:
            if step.width > 1:
                write_entries(cache, outputs[name][:, :, kept], step.start, roll=roll)
            elif roll:
                cache[...] = outputs[name]
            else:  # every layer of every decoded token comes this way, so it is one assignment
                slot = step.start % cache.shape[2]
                cache[:, :, slot : slot + 1] = outputs[name]
