"""Check a model's sizes and weights before a build starts."""

import numpy as np

from sparkport.api.choices import with_recipe
from sparkport.calibration.recipe import Recipe
from sparkport.export.biases import large_biases, score_offset
from sparkport.export.plan import plan_slices
from sparkport.export.weights import Weights
from sparkport.models.checkpoint import Checkpoint
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import EMULATED_CHIP, Chip, check_model
from sparkport.runtime.npu.memory import too_large
from sparkport.runtime.progress import note

LONGEST_COMPILED = 32768
"""The longest context that is known to compile, with 8 MB of on-chip memory."""
_LONGEST_WIDE_CACHE = 2048
_FP16_LARGEST, _FP16_SCORES = 65504, 512


def check_sizes(checkpoint: Checkpoint, settings: Settings, chip: Chip | None) -> None:
    spec, context = checkpoint.spec, settings.context
    slices = [(planned.layers, planned.head) for planned in plan_slices(spec, settings)]
    if chip:
        check_model(chip, spec)
    held = max(
        context if spec.kinds[layer] == "full" else min(context, spec.window or 0) for layer in settings.layer_range
    )
    if chip and held > LONGEST_COMPILED:
        raise SparkportError(
            f"Attention over {held:,} tokens cannot be compiled for the {chip.name} by this version. "
            f"Use a --context of at most {LONGEST_COMPILED}."
        )
    if checkpoint.max_context and context > checkpoint.max_context:
        note(
            f"Warning: {checkpoint.name} was made for at most {checkpoint.max_context:,} tokens, "
            f"and --context is {context:,}."
        )
    if settings.kv_bits == 16 and held > _LONGEST_WIDE_CACHE:
        note("At this context a 16-bit cache makes attention several times slower on the NPU. Consider --kv-bits 8.")
    if (
        settings.whole(spec)
        and (excess := too_large(spec, settings, slices, chip or EMULATED_CHIP))
        and (chip or settings.kv_bits)
    ):
        note(f"Warning: {excess}")


def suit_to_weights(weights: Weights, settings: Settings, recipe: Recipe, chip: Chip | None) -> Settings:
    """Switch on what large biases need, and warn where fp16 may not hold the model."""
    layers = settings.layer_range
    if settings.recipe == "fp16" or (chip and not recipe.quantised):
        _warn_of_fp16(weights, layers)
    if settings.recipe == "fp32" or not large_biases(weights, layers):
        return settings
    if not recipe.quantised:
        return settings.replace(centre_keys=True)
    return with_recipe(settings, recipe.replace(methods={"balance_keys": True} | recipe.methods))


def _warn_of_fp16(weights: Weights, layers: range) -> None:
    spec, check = weights.spec, "Check it with `sparkport eval --backend qnn`, or use --recipe w8a16."
    if (offset := score_offset(weights, layers)) > _FP16_SCORES:
        note(
            f"Warning: the biases of Q and K add up to {offset:,.0f} to an attention score, which fp16 may not hold. "
            f"{check}"
        )
    gains = (f"layer{layer}.{branch}_post_norm.weight" for layer in layers for branch in ("attn", "mlp"))
    if spec.post_norms and sum(np.abs(weights.tensor(name)).max() for name in gains) * spec.hidden**0.5 > _FP16_LARGEST:
        note(f"Warning: this model's residual stream can pass {_FP16_LARGEST:,}, where fp16 overflows. {check}")
