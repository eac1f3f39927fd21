"""The Snapdragon chips, and what their NPUs can run."""

import re
from dataclasses import dataclass

from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.errors import SparkportError

_NARROW_ROTARY = 8
TAKEN_FOR = " as "
"""The separator in results between an unknown chip's own name and the known chip that it is treated as."""


@dataclass(frozen=True)
class Chip:
    name: str
    parts: tuple[str, ...]
    soc_model: int
    htp: int
    vtcm_mb: int
    fp16: bool = True
    aliases: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return _plain(self.name)

    @property
    def block_weights(self) -> bool:
        return self.htp >= 69

    @property
    def shares_weights(self) -> bool:
        return self.htp >= 73

    @property
    def wide_cache(self) -> bool:
        """Whether K and V can have 16 bits."""
        return self.htp >= 73


CHIPS = (
    Chip("888", ("SM8350",), 30, 68, 4, fp16=False),
    Chip("SM8325", ("SM8325",), 34, 68, 4, fp16=False),
    Chip("8 Gen 1", ("SM8450",), 36, 69, 8),
    Chip("8 Plus Gen 1", ("SM8475",), 42, 69, 8),
    Chip("7 Plus Gen 3", ("SM7675",), 70, 73, 4, fp16=False),
    Chip("8 Gen 2", ("SM8550",), 43, 73, 8),
    Chip("8s Gen 3", ("SM8635",), 68, 73, 4, fp16=False),
    Chip("8 Gen 3", ("SM8650",), 57, 75, 8),
    Chip("8 Elite", ("SM8750",), 69, 79, 8),
    Chip("8 Elite Gen 5", ("SM8850",), 87, 81, 8),
    Chip("X Elite", ("SC8380XP", "SC8340XP"), 60, 73, 8, aliases=("X Plus",)),
    Chip("X2 Elite", ("SC8480XP",), 88, 81, 8),
    Chip("Dragonwing 6490", ("QCS6490",), 93, 68, 2, fp16=False, aliases=("6490",)),
    Chip("Dragonwing IQ-9075", ("QCS9075",), 77, 73, 8, aliases=("IQ-9075", "9075")),
    Chip("SA8295P", ("SA8295",), 39, 68, 8),
)


def find_chip(name: str) -> Chip:
    """Return the chip with this name, part number or id, in any letter case."""
    wanted = _plain(name.rpartition(TAKEN_FOR)[2]).removeprefix("snapdragon")
    for chip in CHIPS:
        if wanted in map(_plain, (chip.name, *chip.parts, *chip.aliases, str(chip.soc_model))):
            return chip
    raise SparkportError(f"Unknown chip {name!r}. Choose one of: {', '.join(chip.key for chip in CHIPS)}.")


def check_runs(chip: Chip, recipe: str, kv_bits: int | None) -> None:
    """Refuse a recipe that the chip cannot run, naming one that it can."""
    instead = "--recipe w8a16" + ("" if chip.wide_cache else " --kv-bits 8")
    if recipe in ("fp16", "fp32") and not chip.fp16:
        raise SparkportError(f"The {chip.name} has no float arithmetic on its NPU. Use {instead}.")
    if recipe == "w4a16" and not chip.block_weights:
        raise SparkportError(f"The {chip.name} (HTP {chip.htp}) cannot run blockwise 4-bit weights. Use {instead}.")
    if kv_bits == 16 and not chip.wide_cache:
        raise SparkportError(f"The {chip.name} (HTP {chip.htp}) cannot hold a 16-bit KV cache. Use {instead}.")


def check_model(chip: Chip, spec: Spec) -> None:
    """Refuse a model that QNN cannot run on the chip, or gets wrong."""
    if spec.delta and chip.htp < 73:
        cause = "computes with them 15 dB less exactly than later chips" if chip.fp16 else "has none on its NPU"
        raise SparkportError(
            f"This model's recurrent state needs 16-bit floats, and the {chip.name} (HTP {chip.htp}) {cause}. "
            "Choose a chip with HTP 73 or later, such as 8gen2."
        )
    if not chip.fp16 and any(spec.sizes(layer).experts for layer in range(spec.layers)):
        raise SparkportError(
            f"The {chip.name} has no float arithmetic on its NPU, and a mixture needs it to choose its experts. "
            "Use another chip, or a dense model."
        )
    for kind, sizes in ((kind, spec.sizes(layer)) for layer, kind in enumerate(spec.kinds) if kind in spec.rope):
        odd = [heads for heads in (sizes.heads, sizes.kv_heads) if heads > 1 and heads % 2]
        if odd and sizes.rotary and spec.rope[kind].dims <= _NARROW_ROTARY:
            raise SparkportError(
                f"QNN miscomputes a rotary embedding of {spec.rope[kind].dims} channels on {odd[0]} heads, so this "
                "model cannot run on the NPU. Leave out --soc, and use --backend cpu."
            )


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("+", "plus"))


EMULATED_CHIP = find_chip("8elite")
