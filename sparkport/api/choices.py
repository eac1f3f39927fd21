"""Turn flags into a recipe and a bundle's settings."""

import re
from pathlib import Path
from typing import Any

from sparkport.api.arguments import File, Names, names
from sparkport.calibration.recipe import Recipe, load_recipe
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.npu.chips import Chip

SHORTER_CONTEXTS = (1024, 4096, 16384)
_CHUNK, _DRAFT = 256, 32


def choose_recipe(
    name: File,
    chip: Chip | None,
    kv_bits: int | None = None,
    quick: bool = False,
    without: Names = None,
    with_: Names = None,
    tokens: int | None = None,
) -> Recipe:
    """Load a recipe and apply the flags, which overrule its file."""
    recipe = load_recipe(str(name))
    recipe = recipe.replace(kv_bits=kv_bits or recipe.kv_bits, tokens=tokens or recipe.tokens)
    if quick and recipe.quantised:
        recipe = recipe.quick()
    return recipe.switched(names(with_), True).switched(names(without), False).for_chip(chip)


def choose_settings(spec: Spec, layers: str, lm_head: bool | None, **fields: Any) -> Settings:
    chosen = spec.parse_layers(layers)
    spec.check_context(fields.get("context", 1))
    head = chosen.stop == spec.layers if lm_head is None else lm_head
    return Settings.parse(
        {"layers": (chosen.start, chosen.stop), "head": head, **fields}, "Settings", "Correct the flag."
    )


def with_recipe(settings: Settings, recipe: Recipe) -> Settings:
    methods = recipe.active_methods() if recipe.quantised else ()
    return settings.replace(recipe=recipe.base, kv_bits=recipe.kv_bits, methods=methods, pad_rows=recipe.pad_rows)


def default_out(name: str, spec: Spec, settings: Settings) -> Path:
    layers = "all" if len(settings.layer_range) == spec.layers else "{}-{}".format(*settings.layers)
    return Path("out", re.sub(r"[^\w.-]+", "-", f"{name}-{layers}-{settings.recipe}"))


def graph_sizes(spec: Spec, context: int, chunk: int | None, draft: int | None) -> dict[str, Any]:
    """Choose the graphs' widths and contexts. A draft graph is of use only if it lies between decode and prefill."""
    # The delta rule spills out of on-chip memory at the usual chunk. A hybrid drafts chains, and long ones seldom hold.
    chunk = chunk or (_CHUNK if context >= 2 * _CHUNK and not spec.delta else _CHUNK // 2)
    draft = (_DRAFT if chunk > _DRAFT and not spec.hybrid else _DRAFT // 4) if draft is None else draft
    shorter = [length for length in SHORTER_CONTEXTS if 2 * length <= context]
    return {"chunk": chunk, "draft": draft if 1 < draft < chunk else None, "shorter_contexts": shorter}
