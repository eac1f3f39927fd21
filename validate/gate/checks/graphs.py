"""Run every graph that ships, from the start of its context to the very end.

The widest graphs take one chat that fills the context, and are compared with the fp32 model. The graphs of every other
name take the same chat in a run of their own, and are compared with the widest. They have the same weights and
encodings, so a few tokens tell a fault from rounding, which they could not against fp32.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import GraphKey
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.engine.teacher_forcing import forced_blocks
from sparkport.runtime.progress import note
from sparkport.validate.gate.expected import LongChat, lacking
from sparkport.validate.gate.legacy import first_position
from sparkport.validate.gate.record import Check, Findings, GraphRow
from sparkport.validate.gate.subjects import BundleSubject
from sparkport.validate.held_out import long_chat
from sparkport.validate.metrics import divergence
from sparkport.validate.result import counted
from sparkport.validate.schedules import through, widest_graph
from sparkport.validate.scores import Band, by_position

FP32 = "fp32"
_MOST_PLACES = 32
_LEAST_PLACES = 4
_FIRST_POSITIONS = 4
_BANDS = 16
# A step reads every weight, so this gives a small model more of them.
_WEIGHTS_READ = 6 << 30


@dataclass(frozen=True)
class Allowance:
    """A stretch of n tokens may have n + `spare` times `kl` in all: a healthy model has single tokens far above it."""

    kl: float
    spare: int

    def first_excess(self, positions: Array, kl: Array) -> Band | None:
        start, total, peak, end = 0, 0.0, self.spare * self.kl, None
        for index, excess in enumerate(np.nan_to_num(kl, nan=1e9, posinf=1e9) - self.kl):
            total += excess
            if total > peak:
                peak, end = total, index + 1
            elif total <= 0:
                if end:
                    break
                start, total = index + 1, 0.0
        return Band.of(positions[start:end], kl[start:end]) if end else None


def check(subject: BundleSubject) -> Findings:
    note("Running every graph to the end of its context")
    bundle, text = subject.bundle, subject.text
    chat = subject.expected.long_chat(long_chat(bundle, text.running if text else ()))
    yield from (rows := run_graphs(bundle, subject.backend, chat, subject.limits.max_kl))
    if (known := int(chat.positions.max(initial=subject.reference.windows.shape[1] - 1)) + 1) < bundle.settings.context:
        yield lacking(f"Positions from {known} on against fp32 (the graphs were only compared with each other)")
    if rows:
        yield check_graphs(rows, bundle.spec)


def run_graphs(bundle: Bundle, backend: Backend, chat: LongChat, max_kl: float) -> list[GraphRow]:
    widest = widest_graph(bundle, bundle.settings.context)
    taken = {key: sampled_positions(bundle, backend, key, widest) for key in bundle.keys.values() if key != widest}
    exact, apart = token_divergences(bundle, backend, chat, widest, taken)
    rows, sound = [], bundle.settings.context
    if len(chat.positions):
        rows.append(_row(widest, FP32, chat.positions, exact, Allowance(max_kl, 64)))
        sound = rows[0].fault.first if rows[0].fault else sound
    first, alike = first_position(bundle, chat.tokens), Allowance(max_kl / 2, 8)
    for key, kl in apart.items():
        # From the widest graph's fault on, there is nothing sound to compare with.
        positions = np.arange(first, min(key.context, sound))
        if len(own := positions[taken[key][positions]]):
            row = _row(key, widest.name, own, kl[own], alike)
            # Wrong entries in the cache show only in the tokens that follow.
            rows.append(row.replace(fault=row.fault or alike.first_excess(positions, kl[positions])))
    return rows


def token_divergences(
    bundle: Bundle, backend: Backend, chat: LongChat, widest: GraphKey, taken: dict[GraphKey, Array]
) -> tuple[Array, dict[GraphKey, Array]]:
    """KL of the widest graphs from fp32 at the chat's `positions`, and of each other run from them at all its own."""
    exact, apart = [], {key: np.empty(key.context) for key in taken}
    expected, scored = chain.from_iterable(chat.blocks()), set(chat.positions.tolist())
    with ExitStack() as stack:

        def run(key: GraphKey, positions: Array) -> Iterator[Array]:
            blocks: Any = forced_blocks(bundle, backend, [chat.tokens[: key.context]], through(key, positions, widest))
            return (row for _, _, logits in stack.enter_context(closing(blocks)) for row in logits)

        runs = {key: run(key, positions) for key, positions in taken.items()}
        for position, logits in enumerate(run(widest, np.ones(widest.context, bool))):
            if position in scored:
                exact.append(divergence(next(expected), logits))
            for key, rows in runs.items():
                if position < key.context:
                    apart[key][position] = divergence(logits, next(rows))
    return np.array(exact), apart


def sampled_positions(bundle: Bundle, backend: Backend, key: GraphKey, widest: GraphKey) -> Array:
    """Which positions `key` takes: the start, the end, a sliding window's wrap, and places spread between them."""
    places = int(np.clip(-(-key.context // widest.tokens), _LEAST_PLACES, _MOST_PLACES))
    weights = sum(bundle.manifest.files[part.weights].bytes for part in bundle.manifest.slices)
    steps = int(np.clip(_WEIGHTS_READ // weights, 32, 512))
    if not backend.interactive:  # each step is a job
        places, steps = 1, 4
    elif backend.device.where == "emulated":  # each step takes seconds
        steps = 16
    taken = np.full(key.context, key.context <= steps * key.tokens)
    length = max(2, steps // (places + 1)) * key.tokens
    for start in np.linspace(0, max(0, key.context - length), places + 1).astype(int):
        taken[start : start + length] = True
    taken[: _FIRST_POSITIONS + 2 * key.tokens] = True
    if bundle.spec.window and "sw" in bundle.spec.kinds:
        reach = max(3, length // 2)
        taken[max(0, bundle.spec.window - reach) : bundle.spec.window + reach] = True
    return taken


def check_graphs(rows: Sequence[GraphRow], spec: Spec) -> Check:
    problems = [
        f"{row.graph} is wrong at {row.fault.place()}: KL {row.fault.kl:.3g} from {row.against} on "
        f"{counted(row.fault.tokens, 'token')} (at most {row.max_kl:g})."
        for row in rows
        if row.fault
    ]
    if problems and any(spec.sizes(layer).experts for layer in range(spec.layers)):
        problems[-1] += " In a mixture, a near tie in routing can do this; `sparkport bisect` tells one from a fault."
    runs = (f"{row.graph} KL {row.kl:.5f} from {row.against} on {counted(row.tokens, 'token')}" for row in rows)
    return Check.of("graphs", problems, f"From the start to the end of the context: {'; '.join(runs)}.")


def _row(key: GraphKey, against: str, positions: Array, kl: Array, allowance: Allowance) -> GraphRow:
    return GraphRow(
        graph=key.name,
        context=key.context,
        against=against,
        tokens=len(kl),
        longest_gap=int(np.diff(positions, append=key.context).max()) - 1,
        kl=float(kl.mean()),
        max_kl=allowance.kl,
        by_position=by_position(positions, kl, _BANDS),
        fault=allowance.first_excess(positions, kl),
    )
