"""One run of a graph: which graph, at which position, and the rotary tables and masks for it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Encoding, Tensors
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.bundle.signature import Geometry, Port
from sparkport.runtime.bundle.spec import Kind, Rope
from sparkport.runtime.engine.masks import MASKED, ancestry, visible_keys
from sparkport.runtime.engine.rotary import rotary_tables

_BLOCK = 64


@dataclass
class Step:
    """One run of `count` tokens at position `start`, through the graphs of one key. Their other rows are padding."""

    bundle: Bundle
    key: GraphKey
    start: int
    count: int
    parents: Sequence[int] | None = None
    """For a tree of tokens, the row that each follows."""
    _tables: Tensors = field(default_factory=dict, init=False)

    @property
    def width(self) -> int:
        return self.key.tokens

    @cached_property
    def geometry(self) -> Geometry:
        return replace(self.bundle.geometry, context=self.key.context)

    def table(self, part: Slice, port: Port) -> Array:
        """Return the codes of a cos, sin or mask input."""
        # All slices share them: cos and sin have one encoding, and a mask holds only the two extreme codes.
        if port.name not in self._tables:
            assert port.kind
            encoding = self.bundle.encoding(part, port.stage)
            if port.role == "mask":
                self._tables[port.name] = self._mask(port.kind, encoding)
            else:
                block, row = divmod(self.start, _BLOCK)
                codes = _rotary_codes(self.bundle.spec.rope[port.kind], encoding, block, self.width)
                self._tables[port.name] = codes[int(port.role == "sin")].take(row + self._depths, 2)
        return self._tables[port.name]

    def pad(self, x: Array) -> Array:
        if not (missing := self.width - x.shape[-2]):
            return x
        return np.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, missing), (0, 0)], "edge")

    def _mask(self, kind: Kind, encoding: Encoding) -> Array:
        visible = visible_keys(self.geometry, kind, self.start, self.width, self._follows)
        shown, hidden = _mask_codes(encoding)
        codes = np.full(visible.shape, hidden)
        np.copyto(codes, shown, where=visible)
        return codes

    @cached_property
    def _follows(self) -> Array | None:
        return None if self.parents is None else ancestry(self.parents, self.width)

    @cached_property
    def _depths(self) -> Array:
        return np.arange(self.width) if self._follows is None else self._follows.sum(1) - 1


@lru_cache(16)
def _rotary_codes(rope: Rope, encoding: Encoding, block: int, width: int) -> Array:
    """Return cos and sin for every step that starts in a block of positions, so that decoding only takes a row."""
    return encoding.encode(np.stack(rotary_tables(rope, block * _BLOCK + np.arange(_BLOCK + width))))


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
