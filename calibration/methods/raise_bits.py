"""`raise_bits` (HAWQ): 8 bits for the few 4-bit matrices whose rounding would raise the final KL most."""

from collections.abc import Mapping

from sparkport.calibration.qdq.rounding import weight_format
from sparkport.calibration.qdq.weights import matrix_stage
from sparkport.calibration.recipe import Override, Recipe
from sparkport.export.graph import describe
from sparkport.export.ops import Form
from sparkport.runtime.bundle.spec import Spec

_MOST_BITS = 4.5
# Decode's cycles follow the bytes of the weights. These are a third of a per cent of a 1.7B model's.
_MOST_BYTES = 4 << 20


def ranked(harm: Mapping[str, float]) -> dict[str, list[str]]:
    """Return the stages with their matrices, those first whose rounding does most `harm` for each weight."""
    stages: dict[str, list[str]] = {}
    for name in sorted(harm, key=lambda name: -harm[name]):
        stages.setdefault(matrix_stage(name), []).append(name)
    return stages


def raise_bits(recipe: Recipe, harm: Mapping[str, float], spec: Spec) -> Recipe:
    """Return the recipe with 8 bits where the `harm` for each weight is greatest. Its own overrides still win."""
    layers = (describe(spec, layer, Form()).weights for layer in range(spec.layers))
    shapes = {name: weight.shape for weights in layers for name, weight in weights.items() if name in harm}
    stages = ranked(harm)

    def size(recipe: Recipe, stage: str) -> int:
        return sum(weight_format(shapes[name], recipe.bits(stage), recipe.block).bytes for name in stages[stage])

    elements = sum(rows * columns for rows, columns in shapes.values())
    room = min(_MOST_BYTES, _MOST_BITS * elements / 8 - sum(size(recipe, stage) for stage in stages))
    for stage in stages:
        raised = recipe.replace(override=(Override(stages=stage, bits=8), *recipe.override))
        if 0 < (more := size(raised, stage) - size(recipe, stage)) <= room:
            recipe, room = raised, room - more
    return recipe
