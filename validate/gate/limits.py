"""How far each recipe may be from the fp32 model."""

from sparkport.runtime.bundle.manifest import VERSION
from sparkport.validate.gate.record import Check, Limits
from sparkport.validate.result import counted
from sparkport.validate.scores import Evaluation

# A float recipe leaves room for the NPU's 16 bits.
_BY_RECIPE = {
    "fp32": Limits(max_kl=0.001, min_top1=0.98),
    "fp16": Limits(max_kl=0.002, min_top1=0.97),
    "w8a16": Limits(max_kl=0.01, min_top1=0.93),
    "w4a16": Limits(max_kl=0.12, min_top1=0.79),
    "w4a16-fast": Limits(max_kl=0.15, min_top1=0.77),
}
# A bundle keeps the limits of the release that made it.
_FORMAT_1 = _BY_RECIPE | {"w4a16": Limits(max_kl=0.2, min_top1=0.72)}


def limits_for(
    recipe: str, bundle_format: int = VERSION, max_kl: float | None = None, min_top1: float | None = None
) -> Limits:
    usual, given = (_FORMAT_1 if bundle_format == 1 else _BY_RECIPE)[recipe], {"max_kl": max_kl, "min_top1": min_top1}
    return usual.replace(**{name: limit for name, limit in given.items() if limit is not None})


def check_accuracy(result: Evaluation, limits: Limits) -> Check:
    figures = (
        f"KL {result.kl:.5f} (at most {limits.max_kl:g}) and top-1 {result.top1:.1%} "
        f"(at least {100 * limits.min_top1:g}%) on {counted(result.tokens, 'token')}."
    )
    if result.calibration_text:
        figures += " But that is the calibration text: pass another --text."
    within = result.kl <= limits.max_kl and result.top1 >= limits.min_top1
    return Check(name="accuracy", passed=within and not result.calibration_text, detail=figures)
