"""Scores, softmax and the weighted sum, cut up in the way that is cheapest on the NPU for a graph's sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import onnx_ir as ir

from sparkport.export.ops import Ops
from sparkport.runtime.bundle.spec import MAX_CONTEXT, Kind, Sizes

# The 8 Gen 1 can get attention wrong unless a KV head's query rows are a multiple of this.
ROW_MULTIPLE = 8
# It also gets the scores of so many tokens wrong if their heads are folded into rows that need no padding.
_ALWAYS_PADDED_TOKENS = 4
# Found by trial with QNN's performance model; docs/measurements.md has the cycles.
_APART_TOKENS = 32
"""With the heads apart, QNN 2.51 compiles 16 tokens after one block of the cache to garbage."""
_ALIGNED_SLOTS = 64
_JOINED_SLOTS = 1024
_SOFTMAX_SLOTS = 16384
_NARROW_BLOCKS = {_SOFTMAX_SLOTS: 4096, MAX_CONTEXT: 3328}
_WIDE_BLOCKS = {4096: 768, MAX_CONTEXT: 1024}
"""The slots in a block, for 8-bit and 16-bit caches of up to so many slots."""


def query_rows(sizes: Sizes, tokens: int) -> int:
    """Return the rows of each attention product. With few tokens, a group's heads are folded into the rows."""
    return tokens if tokens >= _APART_TOKENS else sizes.group * tokens


@dataclass(frozen=True)
class _Blocks:
    """Transposed keys and their values, with the number of entries in each block."""

    keys: list[ir.Value]
    values: list[ir.Value]
    sizes: tuple[int, ...]


class Attend:
    def __init__(self, g: Ops) -> None:
        self.g, self.heads_apart = g, g.form.tuned and g.tokens >= _APART_TOKENS
        self._masks = cache(self._cut_mask)

    def __call__(
        self,
        q: list[ir.Value],
        k: list[ir.Value],
        v: list[ir.Value],
        caches: list[ir.Value],
        kind: Kind,
        sizes: Sizes,
        *,
        stores: bool,
    ) -> tuple[list[ir.Value], list[ir.Value]]:
        """Return the result in the pieces of `q`, and what the host stores of K and V."""
        g, slots = self.g, self.g.geometry.slots(kind)
        if rolling := g.geometry.drops_oldest(kind, g.tokens):
            caches, slots = [g.cut(cache, 2, 1, slots) for cache in caches], slots - 1
        cuts = self._cuts(slots) if not rolling else ()
        parted = g.scope in g.form.scores_by_head and not self.heads_apart
        if parted and g.tokens > 1 and len(cuts) == 1:  # see _APART_TOKENS
            cuts = ()
        keys, values = (
            [
                self._entries(past, entries, cuts)
                for past, entries in zip(g.split(cache, *[1] * len(new), axis=1), new, strict=True)
            ]
            for cache, new in zip(caches, (k, v), strict=True)
        )
        counts = (*cuts, g.tokens) if cuts else (slots + g.tokens,)
        blocks = [
            _Blocks([g.move("Transpose", x, perm=[0, 1, 3, 2]) for x in ks], vs, counts)
            for ks, vs in zip(keys, values, strict=True)
        ]
        if parted:
            q, blocks = list(g.split(q[0], *[1] * sizes.heads, axis=1)), self._by_head(blocks[0], sizes.kv_heads)
        attend = partial(self._attend, kind, sizes, self.heads_apart or parted)
        attended = g.each(attend, q, [blocks[i * len(blocks) // len(q)] for i in range(len(q))])
        attended = [g.join(attended, axis=1)] if parted else attended
        if not stores:
            return attended, []
        return attended, [keys[0][0], values[0][0]] if rolling else [g.join(k, axis=1), g.join(v, axis=1)]

    def _cuts(self, slots: int) -> tuple[int, ...]:
        """Return the blocks in which the cache is read, or none if it is joined to the new entries."""
        form, aligned = self.g.form, slots % _ALIGNED_SLOTS == 0
        cheaper = (aligned and self.heads_apart) or (form.narrow_cache and self.g.tokens == 1)
        if not form.tuned or (slots <= _JOINED_SLOTS and not cheaper):
            return ()
        sizes = _NARROW_BLOCKS if form.narrow_cache else _WIDE_BLOCKS
        block = next(size for most, size in sizes.items() if slots <= most) if slots > _JOINED_SLOTS else slots
        return tuple(min(block, slots - at) for at in range(0, slots, block))

    def _entries(self, past: ir.Value, new: ir.Value, cuts: Sequence[int]) -> list[ir.Value]:
        return [*self.g.split(past, *cuts, axis=2), new] if cuts else [self.g.move("Concat", past, new, axis=2)]

    def _by_head(self, blocks: _Blocks, heads: int) -> list[_Blocks]:
        keys, values = ([self.g.split(x, *[1] * heads, axis=1) for x in side] for side in (blocks.keys, blocks.values))
        return [_Blocks([x[i] for x in keys], [x[i] for x in values], blocks.sizes) for i in range(heads)]

    def _attend(self, kind: Kind, sizes: Sizes, one_head: bool, q: ir.Value, blocks: _Blocks) -> ir.Value:
        g = self.g
        rows = g.tokens if one_head else sizes.group * g.tokens
        padded = -(-rows // ROW_MULTIPLE) * ROW_MULTIPLE if g.form.pad_rows else rows
        if g.form.pad_rows and g.tokens == _ALWAYS_PADDED_TOKENS and padded == rows:
            padded += ROW_MULTIPLE
        if not one_head:
            # Query heads that share a KV head become rows of one matrix, so that K and V are never repeated.
            q = g.reshape(q, 1, sizes.kv_heads, rows, -1)
        q = self._filled(q, rows, padded)
        weigh = self._by_block if sum(blocks.sizes[:-1]) > _SOFTMAX_SLOTS else self._at_once
        attended = weigh(q, blocks, kind, padded)
        if padded > rows:
            attended = g.cut(attended, 2, 0, rows)
        shape = [1, 1 if one_head else sizes.heads, g.tokens, sizes.head_dim]
        result = g.op("Reshape", "attn_out", attended, g.constant(shape))
        g.describe(result, summed_in_parts=True)
        return result

    def _at_once(self, q: ir.Value, blocks: _Blocks, kind: Kind, rows: int) -> ir.Value:
        g = self.g
        if len(blocks.keys) == 1:
            scores = g.op("MatMul", "scores", q, blocks.keys[0])
        else:
            parts = [g.op("MatMul", f"scores/block{i}", q, keys) for i, keys in enumerate(blocks.keys)]
            scores = g.op("Concat", "scores", *parts, axis=3)
        probs = self._softmax(scores, self._masks(kind, rows, (sum(blocks.sizes),))[0])[1]
        pairs = enumerate(zip(g.split(probs, *blocks.sizes), blocks.values, strict=True))
        return self._sum([g.op("MatMul", f"attn_out/block{i}", *pair) for i, pair in pairs])

    def _by_block(self, q: ir.Value, blocks: _Blocks, kind: Kind, rows: int) -> ir.Value:
        """Attend with a softmax for each block. A block's share follows from its largest score and probability."""
        g, outputs, totals = self.g, [], []
        for i, parts in enumerate(zip(blocks.keys, blocks.values, self._masks(kind, rows, blocks.sizes), strict=True)):
            keys, values, mask = parts
            masked, probs = self._softmax(g.op("MatMul", f"scores/block{i}", q, keys), mask, f"/block{i}")
            outputs.append(g.op("MatMul", f"attn_out/block{i}", probs, values))
            best = g.op("ReduceMax", f"masked_scores/best{i}", masked, g.constant([3]))
            likeliest = g.move("ReduceMax", probs, g.constant([3]))
            logarithm = g.op("Log", f"block_logs/block{i}", likeliest)
            totals.append(g.op("Sub", f"masked_scores/total{i}", best, logarithm))
        g.describe(logarithm, range="logarithm")
        shares = g.op("Softmax", "attn_probs/shares", g.op("Concat", "masked_scores/totals", *totals, axis=3), axis=-1)
        pairs = enumerate(zip(outputs, g.split(shares, *[1] * len(outputs)), strict=True))
        return self._sum([g.op("Mul", f"attn_out/share{i}", *pair) for i, pair in pairs])

    def _softmax(self, scores: ir.Value, mask: ir.Value, part: str = "") -> tuple[ir.Value, ir.Value]:
        masked = self.g.op("Add", f"masked_scores{part}", scores, mask)
        probs = self.g.op("Softmax", f"attn_probs{part}", masked, axis=-1)
        for value, rule in ((scores, "scores"), (masked, "masked_scores"), (probs, "unit")):
            self.g.describe(value, range=rule, by_key=True, queries=self.g.tokens)
        return masked, probs

    def _sum(self, parts: list[ir.Value]) -> ir.Value:
        total = parts[0]
        for i, part in enumerate(parts[1:]):
            total = self.g.op("Add", f"attn_out/sum{i}", total, part)
        return total

    def _cut_mask(self, kind: Kind, rows: int, sizes: tuple[int, ...]) -> Sequence[ir.Value]:
        """Cut the mask into blocks, and repeat it for each query head of a group.

        Doing that once for a graph is cheaper than unfolding every layer's scores.
        """
        [mask], tokens = self.g.ports("mask", kind=kind), self.g.tokens
        return [part if tokens == 1 else self._filled(part, tokens, rows) for part in self.g.split(mask, *sizes)]

    def _filled(self, x: ir.Value, rows: int, wanted: int) -> ir.Value:
        """Pad `x` to `wanted` rows by repeating it. On the NPU, copies are cheaper padding than zeros."""
        times, rest = divmod(wanted, rows)
        return self.g.join([x] * times + ([self.g.cut(x, 2, 0, rest)] if rest else []), axis=2)
