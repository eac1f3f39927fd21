"""No chat case fails, and at least one is right."""

from collections.abc import Sequence

from sparkport.runtime.progress import note
from sparkport.validate.gate.record import CaseRow, Check, Findings, NotChecked
from sparkport.validate.gate.replies import judge
from sparkport.validate.gate.subjects import BundleSubject, CheckpointSubject
from sparkport.validate.result import counted


def ask(subject: BundleSubject) -> Findings:
    """Generate the replies before the fp32 model scores anything, so that their peak memory is the bundle's."""
    if not subject.whole_gate:
        return [NotChecked("The chat cases.")]
    if subject.bundle.tokenizer and subject.replies:
        return []
    return [Check(name="chat", passed=False, detail="The bundle has no tokenizer, so it cannot be asked anything.")]


def check(subject: BundleSubject | CheckpointSubject) -> Findings:
    if isinstance(subject, BundleSubject):
        tokenizer, context = subject.bundle.tokenizer if subject.whole_gate else None, subject.bundle.settings.context
    else:
        tokenizer, context = subject.tokenizer, subject.context
    if tokenizer:
        note("Comparing the answers with the fp32 model's")
        stop = tokenizer.chat.stop
        answer = subject.expected.answer if isinstance(subject, BundleSubject) else subject.runners.answers(stop)
        yield from (rows := [judge(reply, tokenizer, context, answer) for reply in subject.replies])
        yield chat_check(rows)


def chat_check(rows: Sequence[CaseRow]) -> Check:
    problems = [f"{row.name}: {row.detail}" for row in rows if row.status == "failed"]
    passed = sum(row.status == "passed" for row in rows)
    if not passed and not problems:
        problems = ["No case counts: the fp32 model gets each one wrong too. Pass --cases that it can answer."]
    aside = " The fp32 model also fails the rest." * (passed < len(rows))
    return Check.of("chat", problems, f"The answer is right in {passed} of {counted(len(rows), 'case')}.{aside}")
