"""The states of layers without attention. A graph only reads them, so padding and refused guesses leave no trace."""

from collections.abc import Sequence

import numpy as np

from sparkport.runtime.bundle.encoding import Array, Encoding
from sparkport.runtime.bundle.signature import DECAY_SCALE, PENDING_ROWS, Port, Signature
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.state.base import Allocate, State


class ConvHistory(State):
    """The inputs of a short convolution for the last few tokens, which are zero before the first."""

    overwrites = True

    def __init__(self, port: Port, encoding: Encoding, allocate: Allocate) -> None:
        self.stages, self._zero = [port.stage], encoding.zero_point
        self._array = allocate(port.shape, np.dtype(encoding.dtype))
        self._array[...] = self._zero

    def feed(self, step: Step, port: Port) -> Array:
        return self._array

    def store(self, step: Step, entries: Sequence[Array], rows: Sequence[int]) -> None:
        self._append(entries[0][:, : len(rows)])

    def load(self, entries: Sequence[Array]) -> None:
        self._array[...] = self._zero
        self._append(entries[0])

    def snapshot(self, length: int) -> Array:
        return self._array.copy()

    def rewind(self, snapshot: Array, length: int) -> None:
        self._array[...] = snapshot

    def has_forgotten(self, length: int) -> bool:
        return True

    def _append(self, rows: Array) -> None:
        kept = self._array.shape[1]
        self._array[...] = np.concatenate([self._array, rows[:, -kept:]], 1)[:, -kept:]


class DeltaState(State):
    """The gated delta rule's matrix S for each head. Every token makes it decay * S + kᵀ update.

    That sum is kept here in float32, since in 16 bits a slow decay drifts by tens of decibels over a long chat. Doing
    it for every token would cost more than the layer, so the latest rows wait beside S, and the graph reads both.
    """

    overwrites = True
    _pending: int

    def __init__(self, signature: Signature, layer: int, encoding: Encoding, allocate: Allocate) -> None:
        ports, rows = (signature.ports(role, layer=layer)[1:] for role in ("state", "rows"))
        self.stages = [port.stage for port in rows]
        self._fed = {port.tensor: allocate(port.shape, np.dtype(encoding.dtype)) for port in ports}
        self._fed["k"][...] = self._fed["update"][...] = 0
        # How much is left of each pending row, and last of S.
        self._decays = np.zeros(self._fed["decay"].shape, np.float32)
        self._hold(np.zeros(self._fed["state"].shape, np.float32))

    def feed(self, step: Step, port: Port) -> Array:
        return self._fed[port.tensor]

    def store(self, step: Step, entries: Sequence[Array], rows: Sequence[int]) -> None:
        self._add(*(values[:, :, : len(rows)] for values in entries))

    def load(self, entries: Sequence[Array]) -> None:
        self._hold(np.zeros_like(self._state))
        self._add(*entries)

    def snapshot(self, length: int) -> Array:
        k, update = (self._fed[name][:, :, : self._pending] for name in ("k", "update"))
        return _folded(self._state, self._decays[..., -1:], k, self._decays[..., : self._pending], update)

    def rewind(self, snapshot: Array, length: int) -> None:
        self._hold(snapshot)

    def has_forgotten(self, length: int) -> bool:
        return True

    def _add(self, k: Array, update: Array, logs: Array) -> None:
        count = k.shape[2]
        # The sums from each row to the last: of all the rows, and then of those after each.
        sums = np.cumsum(np.pad(logs[..., 0], ((0, 0), (0, 0), (0, 1)))[..., ::-1], -1, np.float64)[..., None, ::-1]
        whole, each = np.split(np.exp(sums / DECAY_SCALE).astype(np.float32), [1], -1)
        if self._pending + count > PENDING_ROWS:
            self._hold(_folded(self.snapshot(0), whole, k, each, update))
        else:
            slots = slice(self._pending, self._pending + count)
            self._fed["k"][:, :, slots], self._fed["update"][:, :, slots] = k, update
            self._decays *= whole
            self._decays[..., slots] = each
            self._fed["decay"][...], self._pending = self._decays, slots.stop

    def _hold(self, state: Array) -> None:
        """Make this the whole state, with no row pending. It is never changed in place, so a snapshot may share it."""
        self._state, self._pending = state, 0
        self._decays[..., :-1], self._decays[..., -1] = 0, 1
        self._fed["state"][...], self._fed["decay"][...] = state, self._decays


def _folded(state: Array, decay: Array, k: Array, decays: Array, update: Array) -> Array:
    return np.asarray(state * decay + (k.swapaxes(2, 3) * decays) @ update.astype(np.float32))
