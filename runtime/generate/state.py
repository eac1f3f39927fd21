"""One sequence's KV cache on one slice, kept as the graphs' own integers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Encoding, Tensors
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.bundle.signature import Geometry, Signature
from sparkport.runtime.bundle.spec import Kind, Rope
from sparkport.runtime.generate.cache import MASKED, ancestry, slot_positions, visible_keys, write_entries
from sparkport.runtime.generate.rotary import rotary_tables

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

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

    @property
    def geometry(self) -> Geometry:
        return replace(self.bundle.geometry, context=self.key.context)

    def tables(self, part: Slice, kind: Kind) -> Tensors:
        # All slices share them: cos and sin have one encoding, and a mask holds only the two extreme codes.
        if kind not in self._tables:
            bundle, (block, row) = self.bundle, divmod(self.start, _BLOCK)
            cos, sin, mask = f"cos_{kind}", f"sin_{kind}", f"mask_{kind}"
            angles = _rotary_codes(bundle.spec.rope[kind], bundle.encoding(part, cos), block, self.width)
            follows = None if self.parents is None else ancestry(self.parents, self.width)
            rows = slice(row, row + self.width) if follows is None else row + follows.sum(1) - 1
            visible = visible_keys(self.geometry, kind, self.start, self.width, follows)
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


def plan_steps(
    bundle: Bundle, start: int, count: int, *, prefill: bool = True, keys: Collection[GraphKey] = ()
) -> list[Step]:
    """Cut `count` tokens into steps, each through the narrowest graph that takes it, of the shortest context."""
    usable = sorted(key for key in keys or bundle.keys.values() if prefill or key.tokens == 1)
    steps = []
    for at in range(start, start + count, usable[-1].tokens):
        tokens = min(usable[-1].tokens, start + count - at)
        reach = min(at + tokens, bundle.settings.context)
        steps.append(Step(bundle, next(k for k in usable if k.tokens >= tokens and k.context >= reach), at, tokens))
    return steps


def stored_entries(bundle: Bundle, part: Slice) -> Tensors:
    """The stored first token's K and V in a slice, by stage."""
    layers = part.layer_range if bundle.manifest.first_token is not None else ()
    return {f"layer{i}.{side}_cache": bundle.table(part, f"layer{i}.first_{side}") for i in layers for side in "kv"}


class SliceState:
    """`cache` has the arrays of the context that was used last, by their ports. It moves to whichever a step needs."""

    def __init__(
        self, bundle: Bundle, part: Slice, opening: Tensors | None = None, allocate: Allocate = np.empty
    ) -> None:
        """It starts with the entries of an `opening`: by default the stored first token's."""
        self.bundle, self.part, self._allocate = bundle, part, allocate
        self.kinds = Signature(bundle.geometry, part.layer_range).kinds
        self._layers = {f"{side}_cache_{i}": layer for i, layer in enumerate(part.layer_range) for side in "kv"}
        self._arrays: dict[tuple[str, int], Array] = {}
        self.cache: Tensors = {}
        self._writes: list[tuple[str, Array, bool]] = []
        self._geometry = replace(bundle.geometry, context=0)
        self.move(min(bundle.keys.values()).context, 0)
        self.restart(stored_entries(bundle, part) if opening is None else opening)

    def restart(self, opening: Tensors) -> None:
        """Hold these entries alone. Other slots keep their codes, behind the mask."""
        for layer in self.part.layer_range if opening else ():
            self.load(layer, *(opening[f"layer{layer}.{side}_cache"] for side in "kv"))

    def load(self, layer: int, keys: Array, values: Array) -> None:
        """Take a layer's keys and values [heads, positions from 0, size], in the checkpoint's basis."""
        if keys.shape[1] > self.context:
            self.move(self.bundle.settings.context, 0)
        roll = self._geometry.rolls(self.bundle.spec.kinds[layer])
        for side, entries in (("k", keys), ("v", values)):
            codes = self.bundle.to_graph(self.part, f"layer{layer}.{side}_cache", entries[None])
            write_entries(self.cache[f"{side}_cache_{layer - self.part.layers[0]}"], codes, 0, roll=roll)

    def feeds(self, step: Step, x: Array) -> Tensors:
        self.move(step.key.context, step.start)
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

    @property
    def context(self) -> int:
        return self._geometry.context

    def move(self, context: int, length: int) -> None:
        """Put the entries of a sequence of `length` tokens into the slots of another context's graphs."""
        if context == self.context:
            return
        old, new = self._geometry, replace(self._geometry, context=context)
        self._geometry, self._writes = new, []
        for name, layer in self._layers.items():
            kind, before = self.bundle.spec.kinds[layer], self.cache.get(name)
            cache = self.cache[name] = self._array(name, new.slots(kind))
            if before is not None and before is not cache and length:
                positions = slot_positions(old, kind, length)
                slots = np.argsort(positions)[-min(length, len(positions)) :]
                write_entries(cache, before[:, :, slots], length - len(slots), roll=new.rolls(kind))
            self._writes.append((name.replace("cache", "new"), cache, new.rolls(kind)))

    def windows(self) -> list[Array]:
        """The arrays in which a new entry can take the place of an old one."""
        return [self.cache[name] for name, layer in self._layers.items() if self.bundle.spec.kinds[layer] == "sw"]

    def _array(self, name: str, slots: int) -> Array:
        if (name, slots) not in self._arrays:
            port = self.part.graphs["decode"].inputs[name]
            encoding = self.bundle.encoding(self.part, port.stage)
            array = self._allocate((*port.shape[:2], slots, port.shape[3]), np.dtype(encoding.dtype))
            array[...] = encoding.zero_point
            self._arrays[name, slots] = array
        return self._arrays[name, slots]
