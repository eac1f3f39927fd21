"""What can be said against a build from its sizes alone, before any weight is read."""

from sparkport.export.plan import plan_slices
from sparkport.models.checkpoint import Checkpoint
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import EMULATED_CHIP, Chip
from sparkport.runtime.npu.memory import too_large
from sparkport.runtime.progress import note

LONGEST_COMPILED = 32768
"""With 8 MB of on-chip memory. A softmax a block lifts the compiler's own limit, but not the time that it takes."""
_LONGEST_WIDE_CACHE = 2048


def check_sizes(checkpoint: Checkpoint, settings: Settings, chip: Chip | None) -> None:
    spec, context = checkpoint.spec, settings.context
    plan_slices(spec, settings)
    held = max(
        context if spec.kinds[layer] == "full" else min(context, spec.window or 0) for layer in settings.layer_range
    )
    if chip and held > LONGEST_COMPILED:
        raise SparkportError(
            f"The {chip.name} cannot compile attention over {held:,} tokens. "
            f"Use a --context of at most {LONGEST_COMPILED}."
        )
    if checkpoint.max_context and context > checkpoint.max_context:
        note(
            f"Warning: {checkpoint.name} was made for at most {checkpoint.max_context:,} tokens, "
            f"and --context is {context:,}."
        )
    if settings.kv_bits == 16 and held > _LONGEST_WIDE_CACHE:
        note("At this context a 16-bit cache makes attention several times dearer on the NPU. Consider --kv-bits 8.")
    if (
        settings.whole(spec)
        and (excess := too_large(spec, settings, chip or EMULATED_CHIP))
        and (chip or settings.kv_bits)
    ):
        note(f"Warning: {excess}")
