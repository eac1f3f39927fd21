"""One sequence through a whole bundle, a step at a time. It lives in the process that runs the graphs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.engine.driver import Pass, run_slice
from sparkport.runtime.engine.steps import Step, plan_steps
from sparkport.runtime.state.base import Allocate
from sparkport.runtime.state.extra_inputs import ExtraInputs
from sparkport.runtime.state.slice_state import SliceState
from sparkport.runtime.state.snapshots import Snapshot

Rows = Literal["none", "last", "all"]
Run = Callable[[Graph, Sequence[Tensors]], list[Tensors]]

# Drafts guess the same few tokens again and again, so their embeddings are kept as the graph takes them.
_REMEMBERED_TOKENS = 2048


class Engine:
    """A runner of one sequence through a whole bundle. Logits come back as the head's codes, [rows, vocab]."""

    def __init__(
        self, bundle: Bundle, run: Run, allocate: Allocate = np.empty, keys: Collection[str] | None = None
    ) -> None:
        """Make the caches with `allocate`. `keys` names the graphs that may be used, by default all."""
        bundle.require_whole()
        self._bundle, self._run = bundle, run
        self._extras = ExtraInputs(whole=False)
        self._states = [SliceState(bundle, p, self._extras, allocate) for p in bundle.manifest.slices if p.layer_range]
        self._head = SliceState(bundle, bundle.manifest.slices[-1])
        self._caches = [cache for state in self._states for cache in state.states]
        self._keys = [key for name, key in bundle.keys.items() if keys is None or name in keys]
        self._head_inputs: list[Array] = []
        self._pending: list[Pass] = []
        self._remembered = lru_cache(_REMEMBERED_TOKENS)(partial(_embedded, bundle))
        self._saved: dict[int, tuple[Snapshot, Snapshot, Snapshot]] = {}
        self.restart({})

    def restart(self, entries: Tensors) -> None:
        """Begin another sequence after these cache entries, which are as `SliceState.load` takes them."""
        self._length = next((values.shape[1] for values in entries.values()), 0)
        for state in self._states:
            state.load(entries)
        self.mark()
        self._start = self._mark

    def forward(self, tokens: Sequence[int], rows: Rows = "last", prefill: bool = True) -> Array:
        """Add `tokens` to the sequence."""
        origin, logits, self._head_inputs = self._length, [], []
        steps = plan_steps(self._bundle, origin, len(tokens), prefill=prefill, keys=self._keys)
        for step in steps:
            wanted = rows if rows == "all" or step is steps[-1] else "none"
            logits += self._step(step, tokens[step.start - origin :][: step.count], wanted)
            self.accept(range(step.count))
        if len(logits) == 1:
            return logits[0]
        return np.concatenate(logits) if logits else np.empty((0, self._bundle.spec.vocab), np.float32)

    def check(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Array:
        """Return the logits after each token of a draft. Nothing enters the cache until `accept`."""
        if self._bundle.spec.hybrid and parents and list(parents) != list(range(-1, len(parents) - 1)):
            raise ValueError("a recurrent state takes a chain of guesses, and no tree")
        [step] = plan_steps(self._bundle, self._length, len(tokens), keys=self._keys)
        self._head_inputs = []
        return self._step(replace(step, parents=parents), tokens, "all")[0]

    def accept(self, rows: Sequence[int]) -> None:
        """Keep these tokens of the last step."""
        assert self._pending
        for each in self._pending:
            each.accept(rows)
        self._length, self._pending = self._length + len(rows), []

    def widest(self) -> int:
        return max(self._keys).tokens

    def head_inputs(self) -> Array:
        """Return the codes [rows, hidden] from which the latest logits came."""
        return np.concatenate(self._head_inputs or [np.empty((0, self._bundle.spec.hidden), np.uint16)])

    def mark(self) -> None:
        """Copy the states that newer tokens overwrite, so that `rewind` can come back here."""
        self._mark = Snapshot((cache for cache in self._caches if cache.overwrites), self._length)

    def rewind(self, length: int) -> int:
        """Shorten the sequence to `length`, or to the nearest length below it that the state can still give."""
        length = max(self._start.length, min(length, self._length))
        if length < self._mark.length:
            self._mark = self._start
        if length < self._length and any(cache.has_forgotten(self._length) for cache in self._caches):
            self._mark.restore()
            length = self._mark.length
        self._length = length
        return length

    def state_bytes(self) -> int:
        """Return the memory that `save` would take, copying only one cache at a time to find out."""
        return sum(Snapshot([cache], self._length).bytes for cache in self._caches) + self._mark.bytes

    def save(self, key: int) -> None:
        """Keep a copy of the whole sequence, until `forget`."""
        self._saved[key] = Snapshot(self._caches, self._length), self._start, self._mark

    def restore(self, key: int) -> None:
        whole, self._start, self._mark = self._saved[key]
        whole.restore()
        self._length = whole.length

    def forget(self, key: int) -> None:
        del self._saved[key]

    def _step(self, step: Step, tokens: Sequence[int], rows: Rows) -> list[Array]:
        bundle, self._pending = self._bundle, []
        bundle.check_fits(self._length + len(tokens))
        x = np.concatenate([*map(self._remembered, tokens)], 1) if step.parents else _embedded(bundle, *tokens)
        self._extras.put_tokens(bundle, step.start, tokens)
        for state in self._states:
            self._pending.append(latest := Pass(state, step, x))
            run_slice([latest], partial(self._run, bundle.graph(state.part, step.key)))
            x = x if state.part.head else latest.output
        if rows == "none":
            return []
        wanted = slice(0 if rows == "all" else step.count - 1, step.count)
        head = bundle.manifest.slices[-1]
        self._head_inputs.append(x[0, wanted])
        if head.layer_range:
            return [latest.output[wanted]]
        if rows == "last":
            step, x, wanted = Step(bundle, bundle.keys["decode"], step.start, 1), x[:, wanted], slice(None)
        run_slice([latest := Pass(self._head, step, x)], partial(self._run, bundle.graph(head, step.key)))
        return [latest.output[wanted]]


def _embedded(bundle: Bundle, *tokens: int) -> Array:
    return bundle.to_graph(bundle.manifest.slices[0], "embedding", bundle.embed(tokens))[None]
