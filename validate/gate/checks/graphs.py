"""Run every graph that ships, from the start of its context to the very end.

The widest graphs take one chat that fills the context, and are compared with the fp32 model. The graphs of every other
name take the same chat in a run of their own, and are compared with the widest. They have the same weights and
encodings, so a few tokens tell a fault from rounding, which they could not against fp32.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import GraphKey
from sparkport.runtime.engine.teacher_forcing import forced_blocks
from sparkport.runtime.progress import note
from sparkport.validate.gate.checks.routing import routed_run
from sparkport.validate.gate.expected import LongChat, lacking
from sparkport.validate.gate.legacy import first_position
from sparkport.validate.gate.record import Check, Findings, GraphRow
from sparkport.validate.gate.routing import RoutedRun, RouterTaps
from sparkport.validate.gate.subjects import BundleSubject
from sparkport.validate.held_out import long_chat
from sparkport.validate.metrics import divergence
from sparkport.validate.result import counted
from sparkport.validate.schedules import through, widest_graph
from sparkport.validate.scores import Band, by_position

Divergences = Mapping[GraphKey, list[float]]

FP32 = "fp32"
_MOST_PLACES = 32
_LEAST_PLACES = 4
_FIRST_POSITIONS = 4
_BANDS = 16
_UNBROKEN = 4
# A step reads every weight, so this gives a small model more of them.
_WEIGHTS_READ = 6 << 30


@dataclass(frozen=True)
class Allowance:
    """A stretch of n tokens may have n + `spare` times `kl` in all: a healthy model has single tokens far above it."""

    kl: float
    spare: int

    @classmethod
    def alike(cls, max_kl: float) -> "Allowance":
        """Return the allowance between graphs that have the same weights and encodings."""
        return cls(max_kl / 2, 8)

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
    bundle, text, context = subject.bundle, subject.text, subject.bundle.settings.context
    chat = subject.expected.long_chat(long_chat(bundle, text.running if text else ()))
    widest = widest_graph(bundle, context)
    others = (key for key in bundle.keys.values() if key != widest)
    taken = {key: sampled_positions(bundle, subject.backend, key, widest) for key in others}
    routed = {key: run for key in (widest, *taken) if (run := routed_run(subject, key.name))}
    with RouterTaps() if routed else nullcontext(subject.backend) as backend:
        kl, unfollowed = token_divergences(bundle, backend, chat, widest, taken, routed)
    yield from (rows := _rows(bundle, chat, widest, taken, kl, subject.limits.max_kl))
    if (known := int(chat.positions.max(initial=subject.reference.windows.shape[1] - 1)) + 1) < context:
        yield lacking(f"Positions from {known} on against fp32 (the graphs were only compared with each other)")
    if rows:
        yield check_graphs(rows)
    for key, run in routed.items():
        yield from run.findings(float(np.mean(unfollowed[key])))


def _rows(
    bundle: Bundle, chat: LongChat, widest: GraphKey, taken: Mapping[GraphKey, Array], kl: Divergences, max_kl: float
) -> list[GraphRow]:
    rows, sound = [], bundle.settings.context
    if len(chat.positions):
        rows.append(_row(widest, FP32, chat.positions, np.array(kl[widest]), Allowance(max_kl, 64)))
        sound = rows[0].fault.first if rows[0].fault else sound
    first, alike = first_position(bundle, chat.tokens), Allowance.alike(max_kl)
    for key in taken:
        # From the widest graph's fault on, there is nothing sound to compare with.
        positions, apart = np.arange(first, min(key.context, sound)), np.array(kl[key])
        if len(own := positions[taken[key][positions]]):
            row = _row(key, widest.name, own, apart[own], alike)
            # Wrong entries in the cache show only in the tokens that follow.
            rows.append(row.replace(fault=row.fault or alike.first_excess(positions, apart[positions])))
    return rows


def token_divergences(
    bundle: Bundle,
    backend: Backend,
    chat: LongChat,
    widest: GraphKey,
    taken: Mapping[GraphKey, Array],
    routed: Mapping[GraphKey, RoutedRun],
) -> tuple[Divergences, Divergences]:
    """Return the KL of the widest graphs from fp32 at the chat's `positions`, and of each other run from the widest.

    The first result allows for a mixture's near ties, and the second does not.
    """
    kl, unfollowed = (defaultdict[GraphKey, list[float]](list) for _ in range(2))
    expected, scored = chain.from_iterable(chat.blocks()), set(chat.positions.tolist())
    followed = {key: run.logits(np.arange(key.context)) for key, run in routed.items()}
    with ExitStack() as stack:

        def run(key: GraphKey, positions: Array) -> Iterator[Array]:
            force = routed[key].blocks if routed else forced_blocks
            blocks: Any = force(bundle, backend, [chat.tokens[: key.context]], through(key, positions, widest))
            return (row for _, _, logits in stack.enter_context(closing(blocks)) for row in logits)

        def note_kl(key: GraphKey, found: Array, plain: Array, allowing: Array | None) -> None:
            unfollowed[key].append(divergence(plain, found))
            kl[key].append(unfollowed[key][-1] if allowing is None else divergence(allowing, found))

        runs = {key: run(key, positions) for key, positions in taken.items()}
        for position, logits in enumerate(run(widest, np.ones(widest.context, bool))):
            exact = next(followed[widest]) if routed else None
            if position in scored:
                note_kl(widest, logits, next(expected), exact)
            for key in (key for key in runs if position < key.context):
                # Where two runs break a tie differently, they may differ as the fp32 model does between their choices.
                note_kl(key, next(runs[key]), logits, logits + next(followed[key]) - exact if routed else None)
    return kl, unfollowed


def sampled_positions(bundle: Bundle, backend: Backend, key: GraphKey, widest: GraphKey) -> Array:
    """Choose the positions to run `key` at: the start, the end, a sliding window's wrap, and places between them."""
    places = int(np.clip(-(-key.context // widest.tokens), _LEAST_PLACES, _MOST_PLACES))
    files = bundle.manifest.files | bundle.manifest.left_out
    weights = sum(files[part.weights].bytes for part in bundle.manifest.slices)
    steps = int(np.clip(_WEIGHTS_READ // weights, 32, 512))
    if not backend.interactive:  # each step is a job
        places, steps = 1, 4
    elif backend.device.where == "emulated":  # each step takes seconds
        steps = 16
    taken = np.full(key.context, key.context <= steps * key.tokens)
    length = max(2, steps // (places + 1)) * key.tokens
    for start in np.linspace(0, max(0, key.context - length), places + 1).astype(int):
        taken[start : start + length] = True
    if bundle.spec.hybrid and key.tokens == 1:  # an error of the state builds up only while no prefill comes between
        taken[-_UNBROKEN * steps :] = True
    taken[: _FIRST_POSITIONS + 2 * key.tokens] = True
    if bundle.spec.window and "sw" in bundle.spec.kinds:
        reach = max(3, length // 2)
        taken[max(0, bundle.spec.window - reach) : bundle.spec.window + reach] = True
    return taken


def check_graphs(rows: Sequence[GraphRow]) -> Check:
    problems = [
        f"{row.graph} is wrong at {row.fault.place()}: KL {row.fault.kl:.3g} from {row.against} on "
        f"{counted(row.fault.tokens, 'token')} (at most {row.max_kl:g})."
        for row in rows
        if row.fault
    ]
    runs = (f"{row.graph} KL {row.kl:.5f} from {row.against} on {counted(row.tokens, 'token')}" for row in rows)
    return Check.of("graphs", problems, f"Each graph was run up to the end of its context: {'; '.join(runs)}.")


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
