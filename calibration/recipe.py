"""A recipe: the number formats, the methods that are on, and overrides by stage name."""

import tomllib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from math import prod
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, PositiveFloat, model_validator

from sparkport.runtime.bundle.manifest import RecipeName
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import Chip, check_runs
from sparkport.runtime.schema import Record, check_version
from sparkport.runtime.text import read_text

VERSION = 1

Method = Literal[
    "rotate",
    "smooth",
    "first_token",
    "gptq",
    "fit_outputs",
    "balance_keys",
    "mix_product",
    "weigh_outputs",
    "raise_bits",
    "sort_channels",
]
METHODS: tuple[Method, ...] = get_args(Method)

MIN_FITTING_TOKENS = 2048
"""With fewer tokens, the methods that fit to the data would fit to its accidents."""
FROM_GRADIENTS: tuple[Method, ...] = ("weigh_outputs", "raise_bits")
FITTED: tuple[Method, ...] = ("smooth", "gptq", "fit_outputs", *FROM_GRADIENTS)
_TOKENS_AT_8_BITS = 8192
_FEWEST_TOKENS, _MOST_TOKENS = 12288, 49152
_WEIGHTS_TIMES_TOKENS, _TOKENS_A_CHANNEL = 32 * 10**12, 96
_SENSITIVE = (".v_proj", ".g_proj", ".router", ".side_gate", ".side_up", ".beta_proj", ".decay_proj")


class Override(Record):
    stages: str
    bits: Literal[4, 8] | None = None
    headroom: PositiveFloat | None = None

    @model_validator(mode="after")
    def _sets_something(self) -> Self:
        if self.bits is None and self.headroom is None:
            raise ValueError("it sets neither bits nor headroom")
        return self


class Recipe(Record):
    version: int = VERSION
    base: RecipeName = "w8a16"
    kv_bits: Literal[8, 16] | None = None
    tokens: Annotated[int, Field(ge=16, le=1 << 24)] | None = None
    methods: dict[Method | Literal["pad_rows"], bool] = {}
    override: tuple[Override, ...] = ()

    @property
    def quantised(self) -> bool:
        return self.base.startswith("w")

    @property
    def four_bits(self) -> bool:
        return self.base.startswith("w4")

    @property
    def fast(self) -> bool:
        return self.base == "w4a16-fast"

    @property
    def block(self) -> int:
        """How many inputs of a 4-bit matrix share a scale."""
        return 64 if self.fast else 32

    def calibration_tokens(self, spec: Spec, *, own_text: bool = False) -> int:
        """Return how many tokens to calibrate on.

        Rounding to 4 bits goes on gaining from text, so a small model takes what a large one's time would buy. Of the
        built-in text, a very narrow model takes no more than it needs.
        """
        if self.tokens or not self.four_bits:
            return self.tokens or _TOKENS_AT_8_BITS
        weights = sum(prod(shape) for layer in range(spec.layers) for shape in spec.layer_shapes(layer).values())
        most = _MOST_TOKENS if own_text else min(_MOST_TOKENS, _TOKENS_A_CHANNEL * spec.hidden)
        return max(_FEWEST_TOKENS, min(most, _WEIGHTS_TIMES_TOKENS // weights))

    @property
    def pad_rows(self) -> bool:
        """Whether attention pads its rows, a workaround that only chips without a 16-bit cache need."""
        return self.methods.get("pad_rows", self.kv_bits == 8)

    def for_chip(self, chip: Chip | None) -> "Recipe":
        """Return the recipe with `kv_bits` settled, and refuse what the chip cannot run."""
        if not self.quantised and (self.kv_bits or self.override or self.methods):
            raise SparkportError(f"The {self.base} recipe quantises nothing. Leave its options out, or use w8a16.")
        narrow = self.four_bits or (chip is not None and not chip.wide_cache)
        recipe = self.replace(kv_bits=self.kv_bits or (8 if narrow else 16)) if self.quantised else self
        if chip:
            blocks = self.four_bits or any(override.bits == 4 for override in self.override)
            check_runs(chip, "w4a16" if blocks else self.base, recipe.kv_bits)
        return recipe

    def switched(self, methods: Iterable[str], on: bool) -> "Recipe":
        names = [name.strip().replace("-", "_") for listed in methods for name in listed.split(",")]
        if unknown := [name for name in names if name not in (*METHODS, "pad_rows")]:
            raise SparkportError(f"Unknown method {unknown[0]!r}. The methods are: {', '.join(METHODS)}.")
        return self.replace(methods=self.methods | dict.fromkeys(names, on))

    def quick(self) -> "Recipe":
        return self.switched(["gptq", "fit_outputs", *FROM_GRADIENTS], False).replace(
            tokens=self.tokens or MIN_FITTING_TOKENS
        )

    def active_methods(self) -> tuple[Method, ...]:
        # At 8 bits, fitting doubles the time for little.
        default: dict[str, bool] = {
            **dict.fromkeys(("fit_outputs", "sort_channels", *FROM_GRADIENTS), self.four_bits),
            "balance_keys": self.kv_bits == 8,
        }
        return tuple(method for method in METHODS if self.methods.get(method, default.get(method, True)))

    def bits(self, stage: str) -> Literal[4, 8]:
        """Return the bits of the matrix that produces `stage`. The small and sensitive ones keep 8."""
        small = (stage == "head" and not self.fast) or stage.endswith(_SENSITIVE)
        chosen = [override.bits for override in self._matching(stage) if override.bits]
        return chosen[-1] if chosen else 4 if self.four_bits and not small else 8

    def headroom(self, stage: str) -> float | None:
        return next((override.headroom for override in self._matching(stage)[::-1] if override.headroom), None)

    def check_patterns(self, matrices: Collection[str], stages: Collection[str]) -> None:
        for override in self.override:
            for value, names, what in (
                (override.bits, matrices, "matrix"),
                (override.headroom, stages, "stage with a measured range"),
            ):
                if value and not any(fnmatchcase(name, override.stages) for name in names):
                    raise SparkportError(
                        f"The recipe's pattern {override.stages!r} matches no {what} of these layers. "
                        f"Use names such as {sorted(names)[len(names) // 2]}, with * for any part."
                    )

    def _matching(self, stage: str) -> list[Override]:
        return [override for override in self.override if fnmatchcase(stage, override.stages)]


def load_recipe(name: str) -> Recipe:
    """Return the built-in recipe of this name, or read a TOML file."""
    if name.lower() in get_args(RecipeName):
        return Recipe.model_validate({"base": name.lower()})
    path = Path(name).expanduser()
    if not path.exists():
        raise SparkportError(f"Unknown recipe {name!r}. Use {', '.join(get_args(RecipeName))} or a TOML file's path.")
    try:
        data = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SparkportError(f"{path} is not valid TOML: {error}. Correct it.") from None
    check_version(path, data.get("version"), VERSION)
    if not data:
        raise SparkportError(f'{path} is empty. Start it with base = "w8a16" or "w4a16".')
    return Recipe.parse(data, str(path), "docs/recipes.md lists a recipe's keys.")
