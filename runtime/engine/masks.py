"""Which of the cache's slots and of the new tokens each token may see."""

from collections.abc import Sequence

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.signature import Geometry, Port
from sparkport.runtime.bundle.spec import Kind
from sparkport.runtime.engine.rotary import rotary_tables

MASKED = np.float32(-1e30)


def ancestry(parents: Sequence[int], tokens: int) -> Array:
    """Return [tokens, tokens], true where a token is or follows another. Tokens past `parents` are padding."""
    rows = list[bytearray]()  # far quicker than numpy, a row at a time
    for row, parent in enumerate([*parents, *[-1] * (tokens - len(parents))]):
        rows.append(bytearray(rows[parent] if parent >= 0 else tokens))
        rows[row][row] = True
    return np.frombuffer(b"".join(rows), bool).reshape(tokens, tokens)


def visible_keys(geometry: Geometry, kind: Kind, start: int, tokens: int, follows: Array | None = None) -> Array:
    """Return which keys each token sees, as [1, 1, tokens, keys].

    The keys are the cache's slots and then the new tokens, which are in a row unless `follows` makes them a tree.
    """
    queries = start + (np.arange(tokens) if follows is None else follows.sum(1) - 1)
    past = geometry.positions(kind, start)[int(geometry.drops_oldest(kind, tokens)) :]
    keys = np.concatenate([past, queries])
    span = geometry.span(kind)
    visible = np.empty((tokens, len(keys)), bool)
    visible[:] = keys >= (np.maximum(0, queries[:, None] - span + 1) if span else 0)
    visible[:, len(past) :] &= np.tri(tokens, dtype=bool) if follows is None else follows
    return visible[None, None]


def position_table(geometry: Geometry, port: Port, start: int, follows: Array | None = None, shift: int = 0) -> Array:
    """Return the float cos, sin or mask input after `start` cached tokens, with the angles `shift` further on."""
    assert port.kind
    tokens = port.shape[2]
    if port.role == "mask":
        return np.where(visible_keys(geometry, port.kind, start, tokens, follows), np.float32(0), MASKED)
    positions = start + shift + (np.arange(tokens) if follows is None else follows.sum(1) - 1)
    return rotary_tables(geometry.spec.rope[port.kind], positions)[port.role == "sin"]
