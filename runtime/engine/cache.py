"""Which position each cache slot holds, which slots a token may see, and where new entries go."""

from collections.abc import Sequence

import numpy as np

from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.signature import Geometry
from sparkport.runtime.bundle.spec import Kind
from sparkport.runtime.engine.rotary import rotary_tables

MASKED = np.float32(-1e30)


def slot_positions(geometry: Geometry, kind: Kind, length: int) -> Array:
    """The position in each slot after `length` tokens; negative where the slot is empty."""
    slots = geometry.slots(kind)
    if geometry.rolls(kind):
        return np.arange(length - slots, length)
    newest = length - 1
    positions = np.arange(slots) + (newest - newest % slots)
    positions[newest % slots + 1 :] -= slots
    return positions


def ancestry(parents: Sequence[int], tokens: int) -> Array:
    """[tokens, tokens]: which new tokens each follows, itself included. Those past `parents` are padding."""
    rows = list[bytearray]()  # far quicker than numpy, a row at a time
    for row, parent in enumerate([*parents, *[-1] * (tokens - len(parents))]):
        rows.append(bytearray(rows[parent] if parent >= 0 else tokens))
        rows[row][row] = True
    return np.frombuffer(b"".join(rows), bool).reshape(tokens, tokens)


def visible_keys(geometry: Geometry, kind: Kind, start: int, tokens: int, follows: Array | None = None) -> Array:
    """[1, 1, tokens, keys]: the cache's slots, then the new tokens, which are in a row unless `follows` is a tree."""
    queries = start + (np.arange(tokens) if follows is None else follows.sum(1) - 1)
    past = slot_positions(geometry, kind, start)[int(geometry.drops_oldest(kind, tokens)) :]
    keys = np.concatenate([past, queries])
    span = geometry.span(kind)
    visible = np.empty((tokens, len(keys)), bool)
    visible[:] = keys >= (np.maximum(0, queries[:, None] - span + 1) if span else 0)
    visible[:, len(past) :] &= np.tri(tokens, dtype=bool) if follows is None else follows
    return visible[None, None]


def position_tables(geometry: Geometry, kind: Kind, start: int, tokens: int) -> Tensors:
    """The float cos, sin and mask inputs for `tokens` tokens that follow `start` cached ones."""
    cos, sin = rotary_tables(geometry.spec.rope[kind], np.arange(start, start + tokens))
    mask = np.where(visible_keys(geometry, kind, start, tokens), np.float32(0), MASKED)
    return {f"cos_{kind}": cos, f"sin_{kind}": sin, f"mask_{kind}": mask}


def write_entries(cache: Array, entries: Array, start: int, *, roll: bool) -> None:
    """Put the entries [1, heads, n, size] of positions start.. into `cache`, in place."""
    slots, count = cache.shape[2], entries.shape[2]
    if count > slots:
        entries, start, count = entries[:, :, -slots:], start + count - slots, slots
    if roll:
        cache[:, :, : slots - count] = cache[:, :, count:]
        cache[:, :, slots - count :] = entries
        return
    first = start % slots
    fitting = min(count, slots - first)
    cache[:, :, first : first + fitting] = entries[:, :, :fitting]
    if fitting < count:
        cache[:, :, : count - fitting] = entries[:, :, fitting:]


def turned(keys: Array, cos: Array, sin: Array) -> Array:
    """Keys moved on by the angles of these tables."""
    low, high, kept = np.split(keys, [cos.shape[-1] // 2, cos.shape[-1]], axis=-1)
    moved = np.concatenate([low, high], -1) * cos + np.concatenate([-high, low], -1) * sin
    return np.concatenate([moved, np.broadcast_to(kept, (*moved.shape[:-1], kept.shape[-1]))], -1)
