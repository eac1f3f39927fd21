"""genai's scores beside the fp32 model's, as a saved reference has them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparkport.export.genai.record import PackageRecord
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import SparkportError
from sparkport.validate.gate.record import Check, Limits
from sparkport.validate.package.comparing import Scored, check_logits
from sparkport.validate.package.trials import Trial
from sparkport.validate.saved_reference import SavedReference

TURNS = 8
"""Into which each sequence is cut. genai gives one row of logits for a prompt, however long."""
_SEQUENCES = 2
# The limits are meant for thousands of tokens, and these are a few hundred at most.
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Known:
    """`rows` has, for each position whose logits are known, the numbers by which `read` gives them."""

    tokens: list[int]
    rows: dict[int, int]
    read: Callable[[int, int], Array]

    def score(self, trial: Trial) -> list[Scored]:
        known = ((row, self.rows[row.position]) for row in trial.rows if row.position in self.rows)
        return [Scored.of(row, self.read(at, at + 1)[0]) for row, at in known]


def known_sequences(saved: SavedReference, record: PackageRecord) -> list[Known]:
    """Those that the package can run, the longest first."""
    found = [
        known
        for known in _sequences(saved, record.context)
        if record.takes(known.tokens) and len(known.tokens) - 1 in known.rows
    ]
    if not found:
        raise SparkportError(
            f"{saved.path} has no sequence that this package can run. "
            "Write one with `sparkport gate BUNDLE --save-reference`."
        )
    return found[:_SEQUENCES]


def reference_checks(scored: Sequence[Sequence[Scored]], limits: Limits, context: int) -> Iterator[Check]:
    rows = [row for sequence in scored for row in sequence]
    check = partial(check_logits, most=limits.max_kl, other="the fp32 model", standard_errors=_STANDARD_ERRORS)
    yield check("logits", rows)
    share, least = float(np.mean([row.gap == 0 for row in rows])), limits.min_top1
    least -= _STANDARD_ERRORS * float(np.sqrt(least * (1 - least) / len(rows)))
    detail = f"Top-1 {share:.1%} against the fp32 model (at least {least:.0%}), on {len(rows)} tokens."
    yield Check(name="tokens", passed=share >= least, detail=detail)
    if later := [row for row in rows if row.turn > 1]:
        yield check("second_turn", later)
    if (last := scored[0][-1]).position == context - 1:
        yield check("full_context", [row for row in scored[0] if row.turn == last.turn])


def _sequences(saved: SavedReference, context: int) -> Iterator[Known]:
    if "chat.tokens" in saved:
        rows = {position: i for i, position in enumerate(saved["chat.positions"].tolist()) if position < context}
        yield Known(saved["chat.tokens"][: max(rows) + 1].tolist(), rows, partial(saved.rows, "chat.logits"))
    for number, window in enumerate(saved.windows[:, :context].tolist()):
        yield Known(window, {at: at for at in range(saved.header.unscored, len(window))}, partial(saved.logits, number))
