"""One sequence through a whole bundle, a step at a time. It lives in the process that runs the graphs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.engine.carried import Carried
from sparkport.runtime.engine.state import Allocate, SliceState, stored_entries
from sparkport.runtime.engine.steps import Step, plan_steps

Rows = Literal["none", "last", "all"]
Run = Callable[[Graph, Sequence[Tensors]], list[Tensors]]

# Drafts guess the same few tokens again and again, so their embeddings are kept as the graph takes them.
_REMEMBERED_TOKENS = 2048


class Engine:
    """Logits come back as the head's codes, [rows, vocab]. It starts with the stored first token, if any."""

    def __init__(
        self, bundle: Bundle, run: Run, allocate: Allocate = np.empty, keys: Collection[str] | None = None
    ) -> None:
        """The caches live in what `allocate` gives. `keys` names the graphs that may be used, by default all."""
        bundle.require_whole()
        self._bundle, self._run = bundle, run
        self._carried = Carried(whole=False)
        self._states = [
            SliceState(bundle, part, None, self._carried, allocate)
            for part in bundle.manifest.slices
            if part.layer_range
        ]
        self._opening = {stage: v for state in self._states for stage, v in stored_entries(bundle, state.part).items()}
        self._length = self._empty = int(bundle.manifest.first_token is not None)
        self._keys = [key for name, key in bundle.keys.items() if keys is None or name in keys]
        self._head_inputs: list[Array] = []
        self._pending: tuple[Step, list[Tensors]] | None = None
        self._mark: tuple[int, list[tuple[SliceState, int, list[Array]]]] = (self._empty, [])
        self._remembered = lru_cache(_REMEMBERED_TOKENS)(partial(_embedded, bundle))

    def restart(self, opening: Tensors) -> None:
        """Begin another sequence, with the entries of its opening."""
        self._opening, self._length = opening, next((entries.shape[1] for entries in opening.values()), 0)
        self._empty, self._mark = self._length, (self._length, [])
        for state in self._states:
            state.restart(opening)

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
        """The logits after each token of a draft. Nothing enters the cache until `accept`."""
        [step] = plan_steps(self._bundle, self._length, len(tokens), keys=self._keys)
        self._head_inputs = []
        return self._step(replace(step, parents=parents), tokens, "all")[0]

    def accept(self, rows: Sequence[int]) -> None:
        """Keep these tokens of the last step."""
        assert self._pending is not None
        step, outputs = self._pending
        for state, produced in zip(self._states, outputs, strict=True):
            state.store(step, produced, rows)
        self._length, self._pending = self._length + len(rows), None

    def widest(self) -> int:
        return max(self._keys).tokens

    def head_inputs(self) -> Array:
        """The codes [rows, hidden] from which the latest logits came."""
        return np.concatenate(self._head_inputs or [np.empty((0, self._bundle.spec.hidden), np.uint16)])

    def mark(self) -> None:
        """Remember the sliding windows as they are, so that `rewind` can come back here after they have moved on."""
        copies = [(state, state.context, [window.copy() for window in state.windows()]) for state in self._states]
        self._mark = self._length, copies

    def rewind(self, length: int) -> int:
        """Shorten the sequence to `length`, or to the nearest length below it that the cache can still give."""
        geometry, (marked, copies) = self._bundle.geometry, self._mark
        length = max(self._empty, min(length, self._length))
        overwritten = "sw" in geometry.spec.kinds and (geometry.rolls("sw") or self._length > geometry.slots("sw"))
        if length < marked:
            marked, copies = self._mark = self._empty, []
        if length < self._length and overwritten:
            length = marked
            for state, context, windows in copies:
                state.move(context, length)
                for window, copy in zip(state.windows(), windows, strict=True):
                    window[...] = copy
            if length == self._empty:
                for state in self._states:
                    state.restart(self._opening)
        self._length = length
        return length

    def _step(self, step: Step, tokens: Sequence[int], rows: Rows) -> list[Array]:
        bundle, outputs = self._bundle, []
        bundle.check_fits(self._length + len(tokens))
        x = np.concatenate([*map(self._remembered, tokens)], 1) if step.parents else _embedded(bundle, *tokens)
        self._carried.put_tokens(bundle, step.start, tokens)
        for state in self._states:
            outputs += self._run(bundle.graph(state.part, step.key), [state.feeds(step, x)])
            state.lend(step, outputs[-1], step.count)
            x = outputs[-1].get("hidden", x)
        self._pending = step, outputs
        if rows == "none":
            return []
        wanted = slice(0 if rows == "all" else step.count - 1, step.count)
        head = bundle.manifest.slices[-1]
        self._head_inputs.append(x[0, wanted])
        if head.layer_range:
            return [outputs[-1]["logits"][wanted]]
        if rows == "last":
            return [self._run(bundle.graph(head, bundle.keys["decode"]), [{"x": x[:, wanted]}])[0]["logits"]]
        return [self._run(bundle.graph(head, step.key), [{"x": x}])[0]["logits"][wanted]]


def _embedded(bundle: Bundle, *tokens: int) -> Array:
    return bundle.to_graph(bundle.manifest.slices[0], "embedding", bundle.embed(tokens))[None]
