"""The page's first words: whether to ship the bundle, for a reader who knows none of its figures."""

from dataclasses import dataclass

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.bisect.findings import Bisection
from sparkport.validate.gate.limits import limits_for
from sparkport.validate.gate.record import Validation
from sparkport.validate.gate.verdict import Verdict

_CAUSES = {
    "files": "its files are damaged",
    "loads": "a part of it does not load",
    "tokenizer": "it reads or writes text differently from the original model",
    "real_weights": "its weights are random numbers",
    "binaries": "what was compiled for the chip is not this model",
    "accuracy": "it was not shown to be close enough to the original model",
    "graphs": "it goes wrong at some places in a conversation",
    "emulator": "the NPU computes it differently from the CPU",
    "routing": "it chooses other experts than the original model",
    "chat": "it did not pass the test questions",
    "probe": "it gives no usable output",
    "reload": "it gives other results each time that it is loaded",
}
_OTHER_CAUSE = "it does not hold the weights or tables that it should"


@dataclass(frozen=True)
class Headline:
    """The top of the report. `advice` is what to do, and `reason` what was found."""

    word: str
    tone: str
    advice: str
    reason: str


def headline(
    bundle: Bundle, verdict: Verdict, validation: Validation | None, damage: str | None, bisection: Bisection | None
) -> Headline:
    if damage:
        return Headline("Damaged", "bad", f"Do not ship this bundle: {_CAUSES['files']}. Copy it again.", damage)
    if validation and not validation.complete:
        cause = next((_CAUSES.get(check.name) for check in validation.checks if not check.passed), None)
        return Headline("Failed", "bad", f"Do not ship this bundle: {cause or _OTHER_CAUSE}.", verdict.reason)
    if bisection and bisection.fault:
        advice = "Do not ship this bundle: one step of the model is computed wrongly."
        return Headline("Failed", "bad", advice, f"The first bad stage is {bisection.fault.stage}.")
    if validation is None:
        advice = "Do not ship this bundle yet: as it is now, it has not been checked."
        return Headline("Not gated", "open", advice, verdict.reason)
    scores = validation.evaluation
    often = f": it picks the same next word {int(100 * scores.top1)} times in 100" if scores else ""
    advice = f"This bundle is close to the original model{often}. {_next_step(bundle, verdict, validation)}"
    return Headline("Passed", "good", advice, verdict.reason)


def not_checked(verdict: Verdict, validation: Validation | None) -> list[str]:
    if validation is None:
        return ["All that the release gate checks: the files, the tokenizer, accuracy, every graph and the answers."]
    lines = list(verdict.not_checked)
    if validation.where != "hardware":
        lines.append(f"A real chip. The gate ran on {validation.place()}.")
    if validation.binaries == "none":
        lines.append("Context binaries: the bundle has none, so a device compiles its own on first use.")
    return [*lines, "Speed, memory and heat in your app, and whether the original model suits your task."]


def _next_step(bundle: Bundle, verdict: Verdict, validation: Validation) -> str:
    usual = limits_for(bundle.settings.recipe, bundle.manifest.format_version)
    limits, calibration = validation.limits, bundle.manifest.calibration
    if calibration and calibration.quick:
        return "But it is a quick trial build, so build it again without --quick before you ship it."
    if limits and (limits.max_kl > usual.max_kl or limits.min_top1 < usual.min_top1):
        return "But it was held to looser limits than usual, so make sure that they suit you before you ship it."
    if validation.where != "hardware":
        return "It has not run on a real chip, so check it on a device before you ship it."
    if verdict.not_checked:
        return "It ran on a real chip. Read what was not checked before you ship it."
    return f"It ran on a real chip, and is ready to ship for the {validation.soc}."
