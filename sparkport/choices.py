"""From flags to a recipe and a bundle's settings."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calibration.recipe import Recipe, load_recipe
from export.plan import parse_layers
from runtime.chips import Chip
from runtime.manifest import Settings
from runtime.spec import Spec


def choose_recipe(
    name: str,
    chip: Chip | None,
    kv_bits: str | None = None,
    quick: bool = False,
    without: Sequence[str] | None = None,
    with_: Sequence[str] | None = None,
    tokens: int | None = None,
) -> Recipe:
    """The flags overrule the recipe's file."""
    recipe = load_recipe(name)
    recipe = recipe.replace(kv_bits=int(kv_bits) if kv_bits else recipe.kv_bits, tokens=tokens or recipe.tokens)
    if quick and recipe.quantised:
        recipe = recipe.quick()
    return recipe.switched(with_ or (), True).switched(without or (), False).for_chip(chip)


def choose_settings(spec: Spec, layers: str, lm_head: bool | None, **fields: Any) -> Settings:
    chosen = parse_layers(layers, spec)
    head = chosen.stop == spec.layers if lm_head is None else lm_head
    return Settings.parse(
        {"layers": (chosen.start, chosen.stop), "head": head, **fields}, "Settings", "Correct the flag."
    )


def with_recipe(settings: Settings, recipe: Recipe) -> Settings:
    methods = recipe.active_methods() if recipe.quantised else ()
    return settings.replace(recipe=recipe.base, kv_bits=recipe.kv_bits, methods=methods)


def default_out(name: str, spec: Spec, settings: Settings) -> Path:
    layers = "all" if len(settings.layer_range) == spec.layers else "{}-{}".format(*settings.layers)
    return Path("out", re.sub(r"[^\w.-]+", "-", f"{name}-{layers}-{settings.recipe}"))


def graph_widths(chunk: int, draft: int) -> dict[str, int | None]:
    """A draft graph is of use only if it is wider than decode and narrower than prefill."""
    return {"chunk": chunk, "draft": draft if 1 < draft < chunk else None}
