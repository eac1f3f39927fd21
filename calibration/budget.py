"""Meet a KL budget by raising the most sensitive matrices to 8 bits."""

from collections.abc import Callable
from dataclasses import dataclass

from sparkport.calibration.methods.raise_bits import ranked
from sparkport.calibration.recipe import Override, Recipe
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.progress import note

# Aiming a little under the budget usually saves a whole further build.
_MARGIN = 0.9


@dataclass(frozen=True)
class Budgeted:
    bundle: Bundle
    kl: float
    raised: tuple[str, ...]


def meet_budget(
    recipe: Recipe, max_kl: float, build: Callable[[Recipe], Bundle], score: Callable[[Bundle], float]
) -> Budgeted:
    """Build until the budget is met or nothing is left to raise. `build` must rank the matrices."""
    raised: list[str] = []
    while True:
        overrides = tuple(Override(stages=stage, bits=8) for stage in raised)
        bundle = build(recipe.replace(override=recipe.override + overrides))
        kl = score(bundle)
        note(f"A trial has a KL of {kl:.5f} with {len(raised)} matrices raised to 8 bits; --max-kl is {max_kl:g}.")
        formats = {name: f for part in bundle.manifest.slices for name, f in part.quantised_weights.items()}
        harm = {name: f.sensitivity for name, f in formats.items() if f.sensitivity is not None}
        if kl <= max_kl or not harm:
            return Budgeted(bundle, kl, tuple(raised))
        # KL grows about in line with the summed errors, so take away their share that is over the budget.
        excess = sum(harm.values()) * (1 - _MARGIN * max_kl / kl)
        for stage, names in ranked({name: harm[name] / formats[name].elements for name in harm}).items():
            raised.append(stage)
            excess -= sum(harm[name] for name in names)
            if excess <= 0:
                break
