"""A client, which speculates and takes turns back, gets what a plain genai loop gets; and it answers the cases."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from sparkport.export.genai.clients import DESCRIPTION
from sparkport.models.checkpoint import Source
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import track
from sparkport.runtime.text import read_json
from sparkport.validate.gate.checks.chat import chat_check
from sparkport.validate.gate.checks.genai_logits import SAME_GRAPHS_KL, TIE, Scored, check_logits
from sparkport.validate.gate.expected import Expected
from sparkport.validate.gate.genai.trials import STEPS, Row
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.replies import Reply, ask, judge
from sparkport.validate.gate.subjects import PackageSubject
from sparkport.validate.source import source_for


def check(subject: PackageSubject) -> Findings:
    if not subject.record.client_contexts:
        return
    most = SAME_GRAPHS_KL[subject.record.settings.kv_bits] if subject.max_kl is None else subject.max_kl
    yield check_logits("rewinding", list(_known_text(subject)), most, "a plain genai loop")
    gaps = [(where, gap) for where, prompt in _prompts(subject).items() for gap in _gaps(subject, prompt)]
    problems = [
        f"{where}, the client picks a token whose logit is {gap:.2f} below the best in a plain genai loop."
        for where, gap in gaps
        if not gap <= TIE
    ]
    ties = sum(gap > 0 for _, gap in gaps)
    detail = f"The client and a plain genai loop agree on {len(gaps) - ties} of {len(gaps)} greedy tokens."
    yield Check.of("speculation", problems, detail + f" The rest are ties, with logits within {TIE}." * bool(ties))


def check_cases(subject: PackageSubject) -> Findings:
    if subject.cases and subject.tokenizer:
        tokenizer, context, model = subject.tokenizer, subject.record.context, subject.client
        replies = [
            ask(case, tokenizer, context, model.generate_tokens, model.device.where)
            for case in track(subject.cases, "Cases")
        ]
        origin = subject.bundle or model.bundle
        answer = partial(_answer, Expected(origin, source_for(origin, Source()), subject.saved))
        yield from (rows := [judge(reply, tokenizer, context, answer) for reply in replies])
        yield chat_check(rows)


def _answer(expected: Expected, reply: Reply, whole: bool) -> list[int] | None:
    """Return the fp32 model's answer, if that model is available."""
    with suppress(SparkportError, ModuleNotFoundError):
        return expected.answer(reply, whole)
    return None


def _known_text(subject: PackageSubject) -> Iterator[Scored]:
    """Score the turns of the plain config's full context. The last comes first, so that the other is a rewind."""
    full = subject.full
    for turn in range(full.turn, 0, -1):
        right = {row.position: row.logits for row in full.rows if row.turn == turn}
        for start, rows in subject.client.blocks(full.tokens[: max(right) + 1], min(right)):
            yield from (Scored.of(Row(at, turn, row), right[at]) for at, row in enumerate(rows, start))


def _prompts(subject: PackageSubject) -> dict[str, list[int]]:
    text, (*shorter, _) = subject.full.tokens, subject.record.client_contexts
    about: Any = read_json(subject.folder / DESCRIPTION)
    prompts = {f"Past the context of {length}": text[: max(1, length - STEPS // 2)] for length in shorter}
    # A text that repeats itself gives the drafts something to guess.
    prompts["After a short prompt"] = text[: min(STEPS, len(text) // 4)] * 2
    return prompts | ({"After the stored system prompt": [*about["opening"], text[-1]]} if about["opening"] else {})


def _gaps(subject: PackageSubject, prompt: Sequence[int]) -> list[float]:
    """Return how far each token of the client's answer lies below the plain config's best, given the same tokens."""
    answer, trial = list(subject.client.generate_tokens(prompt, STEPS)), subject.trial()
    trial.prompt(prompt)
    trial.force(answer[:-1])
    return [float(row.logits.max() - row.logits[token]) for row, token in zip(trial.rows, answer, strict=True)]
