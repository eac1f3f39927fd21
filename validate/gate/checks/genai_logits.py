"""genai's logits are the bundle's, or within the recipe's limits of the fp32 model's in a saved reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from sparkport.export.genai.record import PackageRecord
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.teacher_forcing import forced_blocks
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import note
from sparkport.validate.gate.genai.rounding import RoundedBundle
from sparkport.validate.gate.genai.trials import Row, Trial, converse, follow
from sparkport.validate.gate.limits import limits_for
from sparkport.validate.gate.record import Check, Findings, NotChecked
from sparkport.validate.gate.subjects import PackageSubject
from sparkport.validate.metrics import divergence
from sparkport.validate.saved_reference import SavedReference

SAME_GRAPHS_KL = {None: 1e-4, 16: 1e-3, 8: 1e-2}
"""The KL limit by the cache's bits. The same graphs round some codes the other way if chunks are cut elsewhere."""
TIE = 0.1
# genai gives one row of logits for a prompt, however long, so a reference's sequence is cut into turns.
_TURNS, _SEQUENCES = 8, 2
# The limits are meant for thousands of tokens, and these are a few hundred at most.
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Scored:
    """One scored position.

    `gap` is how far genai's token lies below the best, in the logits that it is compared with.
    """

    position: int
    turn: int
    kl: float
    gap: float

    @classmethod
    def of(cls, row: Row, right: Array) -> Self:
        taken = int(row.logits.argmax()) if row.chosen is None else row.chosen
        return cls(row.position, row.turn, divergence(right, row.logits), float(right.max() - right[taken]))


@dataclass(frozen=True)
class Known:
    """A sequence of a saved reference. `rows` maps each position with known logits to the row that `read` gives."""

    tokens: list[int]
    rows: dict[int, int]
    read: Callable[[int, int], Array]

    def score(self, trial: Trial) -> list[Scored]:
        known = ((row, self.rows[row.position]) for row in trial.rows if row.position in self.rows)
        return [Scored.of(row, self.read(at, at + 1)[0]) for row, at in known]


def check(subject: PackageSubject) -> Findings:
    return _against_reference(subject, subject.saved) if subject.saved else _against_bundle(subject)


def known_sequences(saved: SavedReference, record: PackageRecord) -> list[Known]:
    """Return the reference's sequences that the package can run, the longest first."""
    sequences = _sequences(saved, record.context)
    if not (found := [x for x in sequences if record.takes(x.tokens) and len(x.tokens) - 1 in x.rows]):
        raise SparkportError(
            f"{saved.path} has no sequence that this package can run. "
            "Write one with `sparkport gate BUNDLE --save-reference`."
        )
    return found[:_SEQUENCES]


def _against_reference(subject: PackageSubject, saved: SavedReference) -> Findings:
    record, known = subject.record, known_sequences(saved, subject.record)
    scored = [sequence.score(follow(subject.trial(), sequence.tokens, _TURNS)) for sequence in known]
    limits = limits_for(record.settings.recipe, record.bundle_format_version, subject.max_kl, subject.min_top1)
    rows = [row for sequence in scored for row in sequence]
    check = partial(check_logits, most=limits.max_kl, other="the fp32 model", standard_errors=_STANDARD_ERRORS)
    yield check("logits", rows)
    share, least = float(np.mean([row.gap == 0 for row in rows])), limits.min_top1
    least -= _STANDARD_ERRORS * float(np.sqrt(least * (1 - least) / len(rows)))
    detail = f"Top-1 {share:.1%} against the fp32 model (at least {least:.0%}), on {len(rows)} tokens."
    yield Check(name="tokens", passed=share >= least, detail=detail)
    if later := [row for row in rows if row.turn > 1]:
        yield check("second_turn", later)
    if (last := scored[0][-1]).position == record.context - 1:
        yield check("full_context", [row for row in scored[0] if row.turn == last.turn])
    else:
        yield NotChecked(f"The logits past token {last.position + 1}, where the reference ends. Save it with `gate`.")


def _against_bundle(subject: PackageSubject) -> Findings:
    """Compare genai with the bundle on the tokens that genai ran, so that one tie does not spoil all that follows."""
    assert subject.bundle is not None
    full, record, backend = subject.full, subject.record, subject.backend
    trials = converse(subject.trial(), subject.tokenizer, full.tokens), full
    note("Running the same tokens through the bundle")
    bundle = subject.bundle if record.embedding_kl is None else RoundedBundle(subject.bundle.folder)
    max_kl = SAME_GRAPHS_KL[record.settings.kv_bits] if subject.max_kl is None else subject.max_kl
    scored = list[Scored](), list[Scored]()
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
        f"After position {row.position}, genai picks a token whose logit is {row.gap:.2f} below the bundle's best."
        for row in rows
        if not row.gap <= TIE
    ]
    ties = sum(row.gap > 0 for row in rows)
    detail = f"genai and the bundle agree on {len(rows) - ties} of {len(rows)} greedy tokens, over two turns."
    return Check.of("tokens", problems, detail + f" The rest are ties, with logits within {TIE}." * bool(ties))


def _sequences(saved: SavedReference, context: int) -> Iterator[Known]:
    if "chat.tokens" in saved:
        rows = {position: i for i, position in enumerate(saved["chat.positions"].tolist()) if position < context}
        yield Known(saved["chat.tokens"][: max(rows) + 1].tolist(), rows, partial(saved.rows, "chat.logits"))
    for number, window in enumerate(saved.windows[:, :context].tolist()):
        yield Known(window, {at: at for at in range(saved.header.unscored, len(window))}, partial(saved.logits, number))
