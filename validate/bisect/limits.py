"""The least SNR that a healthy stage has on the other side's inputs. docs/debugging.md has the measured margins."""

import numpy as np

from sparkport.runtime.npu.chips import find_chip
from sparkport.validate.metrics import decibels
from sparkport.validate.stages.graph_rung import GraphRung
from sparkport.validate.stages.rungs import Rung
from sparkport.validate.stages.trace import Trace

AGREED_DB = 40.0
"""A slice or a layer that agrees this well is under no suspicion."""
ALIKE_DB = 10.0
"""Two runs that have the same fault are closer than this in their errors."""

_FLOAT32 = 80.0
_SIXTEEN_BITS = 30.0
# Before HTP 73, a healthy MatMul is 33 to 50 dB from the CPU's.
_OLD_CHIP = 20.0
_WEIGHTS = {8: 20.0, 4: 5.0}
_FITTED = 10.0
_NARROW_CACHE = 15.0
# Heads that rest on the first token put out little beside the step of an 8-bit V.
_NARROW_VALUES = 8.0
_APPROXIMATE_GELU = 20.0
# Where a few huge values set the range, ordinary tokens use few of its 16 bits.
_RARE_PEAKS = 20.0


def limit_db(subject: GraphRung, other: Rung, layer: int, stage: str, baseline: Trace) -> float:
    """Return a stage's least healthy SNR, which follows the coarsest format that it meets unless both sides share
    it.
    """
    settings, stages = subject.bundle.settings, subject.codec(layer).stages
    described = stages[stage]
    exact = settings.recipe == "fp32" and subject.device.where == "cpu" and other.device.backend != "bf16"
    limits = [_FLOAT32 if exact else _SIXTEEN_BITS]
    if subject.device.soc and find_chip(subject.device.soc).htp < 73:
        limits.append(_OLD_CHIP)
    if isinstance(other, GraphRung) and other.bundle is subject.bundle:
        return min(limits)
    weights = subject.codec(layer).part.quantised_weights
    bits = [weights[weight.name].bits for weight in described.weights if weight.name in weights]
    limits += [_WEIGHTS[count] for count in bits]
    if bits and "fit_outputs" in settings.methods:
        limits.append(_FITTED)
        if described.added_to:
            # It is fitted to take errors out of the residual stream, which may be large beside its own values.
            stream = baseline[described.added_to[1]]
            ratio = decibels(float(np.sum(stream**2)), float(np.sum(baseline[stage] ** 2)))
            limits.append(round(_FITTED - ratio, 1))
    # Shared K and V come from this side's own earlier layer, with the errors of all before it.
    shared = (
        settings.kv_bits and layer < subject.bundle.spec.layers and subject.bundle.spec.sizes(layer).kv_from is not None
    )
    if (settings.kv_bits == 8 or shared) and any(stages[name].range == "cache" for name in (stage, *described.reads)):
        limits.append(_NARROW_VALUES if described.summed_in_parts else _NARROW_CACHE)
    if described.approximate:
        limits.append(_APPROXIMATE_GELU)
    if settings.kv_bits and described.heavy_tailed:
        limits.append(_RARE_PEAKS)
    return min(limits)
