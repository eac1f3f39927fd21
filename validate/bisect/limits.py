"""The least SNR that a healthy stage has on the other side's inputs. docs/debugging.md has the measured margins."""

from collections.abc import Collection

from validate.stages.graph_rung import GraphRung
from validate.stages.rungs import Rung
from validate.stages.trace import kind_of

AGREED_DB = 40.0
"""A slice or a layer that agrees this well is under no suspicion."""
ALIKE_DB = 10.0
"""Two runs that have the same fault are closer than this in their errors."""

_FLOAT32 = 80.0
_SIXTEEN_BITS = 30.0
_WEIGHTS = {8: 20.0, 4: 5.0}
_NARROW_CACHE = 15.0
_APPROXIMATE_GELU = 20.0


def limit_db(subject: GraphRung, other: Rung, layer: int, stage: str, reads: Collection[str]) -> float:
    """It follows the coarsest format that the stage meets, unless both sides round alike."""
    settings = subject.bundle.settings
    exact = settings.recipe == "fp32" and subject.device.where == "cpu" and other.device.backend != "bf16"
    limits = [_FLOAT32 if exact else _SIXTEEN_BITS]
    if isinstance(other, GraphRung) and other.bundle is subject.bundle:
        return limits[0]
    weights = subject.codec(layer).part.quantised_weights
    prefix = "head." if stage == "logits" else f"{stage}.weight"
    limits += [_WEIGHTS[weight.bits] for name, weight in weights.items() if name.startswith(prefix)]
    if settings.kv_bits == 8 and any(name.endswith("_cache") for name in (stage, *reads)):
        limits.append(_NARROW_CACHE)
    if settings.gelu != "exact" and kind_of(stage) == "mlp_act":
        limits.append(_APPROXIMATE_GELU)
    return min(limits)
