"""genai's scores beside the bundle's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.teacher_forcing import forced_blocks
from sparkport.validate.gate.record import Check
from sparkport.validate.metrics import divergence
from sparkport.validate.package.trials import Row, Trial

SAME_GRAPHS_KL = {None: 1e-4, 16: 1e-3, 8: 1e-2}
"""By the cache's bits. The same graphs, on chunks that are cut elsewhere, round some codes the other way."""
_TIE = 0.1


@dataclass(frozen=True)
class Scored:
    """`gap` is how far the token that genai took lies below the best, in the logits that it is compared with."""

    position: int
    turn: int
    kl: float
    gap: float

    @classmethod
    def of(cls, row: Row, right: Array) -> Self:
        taken = int(row.logits.argmax()) if row.chosen is None else row.chosen
        return cls(row.position, row.turn, divergence(right, row.logits), float(right.max() - right[taken]))


def bundle_checks(chat: Trial, full: Trial, bundle: Bundle, backend: Backend, max_kl: float) -> Iterator[Check]:
    """The bundle is given the tokens that genai ran, so that one tie does not spoil all that follows it."""
    trials, scored = (chat, full), (list[Scored](), list[Scored]())
    for i, start, logits in forced_blocks(bundle, backend, [trial.tokens for trial in trials]):
        rows = (row for row in trials[i].rows if start <= row.position < start + len(logits))
        scored[i].extend(Scored.of(row, logits[row.position - start]) for row in rows)
    check = partial(check_logits, most=max_kl, other="the bundle")
    yield check("logits", [row for rows in scored for row in rows if row.turn == 1])
    yield _check_tokens(scored[0])
    yield check("second_turn", [row for row in scored[0] if row.turn == 2])
    yield check("full_context", [row for row in scored[1] if row.turn == 2])


def check_logits(name: str, rows: Sequence[Scored], most: float, other: str, standard_errors: int = 0) -> Check:
    kl, positions = np.array([row.kl for row in rows]), [row.position for row in rows]
    room = min(most, standard_errors * float(kl.std()) / len(rows) ** 0.5)
    limit = f"at most {most:g}" + f", give or take {room:.2g}" * bool(room)
    where = f"{len(rows)} positions from {min(positions)} to {max(positions)}"
    detail = f"KL {kl.mean():.6f} from {other} ({limit}), at {where}."
    return Check(name=name, passed=bool(kl.mean() <= most + room), detail=detail)


def _check_tokens(rows: Sequence[Scored]) -> Check:
    problems = [
        f"After position {row.position} genai takes a token that the bundle puts {row.gap:.2f} below its best."
        for row in rows
        if not row.gap <= _TIE
    ]
    ties = sum(row.gap > 0 for row in rows)
    detail = f"{len(rows) - ties} of {len(rows)} greedy tokens, over two turns, are the bundle's."
    return Check.of("tokens", problems, detail + f" The rest are ties, within {_TIE}." * bool(ties))
