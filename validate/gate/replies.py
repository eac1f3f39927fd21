"""Run the chat cases, and judge each beside the fp32 model's answer."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.teacher_forcing import forced_blocks
from sparkport.runtime.generate.model import Model
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.progress import note, track
from sparkport.validate.gate.cases import Case, FillingCase, case_tokens, final_answer
from sparkport.validate.gate.record import CaseRow, Status
from sparkport.validate.result import counted

# A device may round two logits this close the other way.
_TIE = 0.1


@dataclass
class Reply:
    case: Case
    prompt: list[int]
    generated_on: str
    tokens: list[int] = field(default_factory=list)
    seconds: float = 0.0
    peak_memory: int = 0
    device_differs_at: int | None = None


Generate = Callable[[list[int], int], Iterable[int]]
"""A function from a prompt and a token limit to the greedy continuation."""
Answer = Callable[[Reply, bool], list[int] | None]
"""A function that gives the fp32 model's answer to a reply's prompt: whole, or to just past the first difference."""


def ask(case: Case, tokenizer: Tokenizer, context: int, generate: Generate, where: str) -> Reply:
    prompt = case_tokens(tokenizer, case)
    reply = Reply(case, prompt, where, peak_memory=_memory())
    started, room = time.perf_counter(), min(case.max_tokens, context - len(reply.prompt))
    for token in generate(reply.prompt, room) if room > 0 else ():
        reply.tokens.append(token)
        reply.peak_memory = max(reply.peak_memory, _memory())
    reply.seconds = time.perf_counter() - started
    return reply


def replies_on(bundle: Bundle, backend: Backend, cases: Sequence[Case]) -> list[Reply]:
    note(f"Asking {counted(len(cases), 'chat case')}")
    if backend.interactive:
        return _generate(bundle, backend, cases)
    with CpuBackend() as cpu:
        replies = _generate(bundle, cpu, cases)
    follow_on_device(bundle, backend, replies)
    return replies


def follow_on_device(bundle: Bundle, backend: Backend, replies: Sequence[Reply]) -> None:
    """Note in each reply the first token that a batch-only device would not have chosen as the CPU did."""
    replies = [reply for reply in replies if reply.tokens]
    for i, start, logits in forced_blocks(bundle, backend, [reply.prompt + reply.tokens[:-1] for reply in replies]):
        reply = replies[i]
        for at, row in enumerate(logits, start + 1 - len(reply.prompt)):
            if at >= 0 and reply.device_differs_at is None and not row.max() - row[reply.tokens[at]] <= _TIE:
                reply.device_differs_at = at


def judge(reply: Reply, tokenizer: Tokenizer, context: int, answer: Answer) -> CaseRow:
    case, ours = reply.case, _Reading(reply, reply.tokens, tokenizer)
    out_of_context = not ours.stopped and len(reply.tokens) < case.max_tokens
    tokens = answer(reply, not ours.right) if reply.tokens else None
    theirs = None if tokens is None else _Reading(reply, tokens, tokenizer)
    ended = theirs and (theirs.stopped or len(tokens or ()) == case.max_tokens)
    excused = theirs is not None and not theirs.right and (not out_of_context or isinstance(case, FillingCase))
    status: Status = "failed"
    if reply.device_differs_at is not None:
        detail = f"The device and the CPU choose differently at token {reply.device_differs_at + 1} of the answer."
    elif ours.right:
        status, detail = "passed", "Right."
    elif excused:
        status, detail = "reference_wrong", "The fp32 model gets it wrong too, so it does not count."
    elif out_of_context:
        detail = (
            f"Ran out of context: {len(reply.prompt)} tokens of prompt and {len(reply.tokens)} of output, with room "
            f"for {context}. Build with a larger --context."
        )
    else:
        detail = "The answer does not match." if ours.stopped else f"No stop token within {case.max_tokens} tokens."
        detail += " The fp32 model gets it right." if theirs else " The fp32 model was not available to compare with."
    return CaseRow(
        name=case.name,
        prompt=case.question,
        expect=case.expect,
        prompt_tokens=len(reply.prompt),
        output_tokens=len(reply.tokens),
        output=ours.text,
        final_answer=ours.answer,
        matched_expected=ours.matched,
        finished_by_eos=ours.stopped,
        finish="stop" if ours.stopped else "context" if out_of_context else "max_tokens",
        seconds=round(reply.seconds, 3),
        peak_memory_bytes=reply.peak_memory,
        generated_on=reply.generated_on,
        device_differs_at=reply.device_differs_at,
        reference_output=theirs.text if theirs else None,
        reference_matched=theirs.right if theirs and ended else None,
        status=status,
        detail=detail,
    )


class _Reading:
    def __init__(self, reply: Reply, tokens: list[int], tokenizer: Tokenizer) -> None:
        self.stopped = bool(tokens) and tokens[-1] in tokenizer.chat.stop
        self.text = tokenizer.decode(tokens[: len(tokens) - self.stopped])
        self.answer = final_answer(tokenizer, reply.prompt, tokens[: len(tokens) - self.stopped])
        self.matched = re.search(reply.case.expect, self.answer) is not None
        self.right = self.matched and self.stopped


def _generate(bundle: Bundle, backend: Backend, cases: Sequence[Case]) -> list[Reply]:
    tokenizer, context = bundle.require_tokenizer(), bundle.settings.context
    generate = Model(bundle, backend).generate_tokens
    try:
        return [ask(case, tokenizer, context, generate, backend.device.where) for case in track(cases, "Cases")]
    finally:
        for graph in (graph for part in bundle.manifest.slices for graph in bundle.graphs(part)):
            backend.release(graph)


def _memory() -> int:
    process, total = psutil.Process(), 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):  # a child may end meanwhile
            total += member.memory_info().rss
    return total
