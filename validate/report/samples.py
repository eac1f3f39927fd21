"""Text for the page where no gate has left any, or the user has a prompt of their own."""

from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.package.model import PackageModel
from sparkport.validate.gate.cases import EASY_CASE, Case
from sparkport.validate.gate.expected import Expected
from sparkport.validate.gate.record import CaseRow
from sparkport.validate.gate.replies import ask, judge, replies_on

_TOKENS = 96


def sample_text(
    bundle: Bundle, expected: Expected, prompt: str | None, model: PackageModel | None = None
) -> list[CaseRow]:
    """Answer one question, to be shown and not judged. A package answers through its `model`."""
    if not (bundle.manifest.whole and bundle.tokenizer):
        return []
    case = Case(name="sample", prompt=prompt or EASY_CASE.prompt, expect=".", max_tokens=_TOKENS)
    if model:
        reply = ask(case, bundle.tokenizer, model.context, model.generate_tokens, model.device.where)
    else:
        with CpuBackend() as cpu:
            [reply] = replies_on(bundle, cpu, [case])
    bundle.check_fits(len(reply.prompt) + 1 if prompt else 0, "The prompt with one token of answer")
    reply.case = case.replace(max_tokens=min(_TOKENS, bundle.settings.context - len(reply.prompt)))
    row = judge(reply, bundle.tokenizer, bundle.settings.context, expected.answer)
    return [row.replace(detail="")] if row.output_tokens else []
