"""How far each recipe may be from the fp32 model."""

from sparkport.runtime.bundle.manifest import VERSION
from sparkport.validate.gate.record import Limits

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
    usual, overrides = (
        (_FORMAT_1 if bundle_format == 1 else _BY_RECIPE)[recipe],
        {"max_kl": max_kl, "min_top1": min_top1},
    )
    return usual.replace(**{name: limit for name, limit in overrides.items() if limit is not None})
