"""adapter_config.json. Plain LoRA is taken, and whatever else peft can train is refused by name."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, NonNegativeInt, PositiveInt

from sparkport.models.files import Files, read_object
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.schema import Record

CONFIG = "adapter_config.json"
MERGE_IT = "Merge it with peft's merge_and_unload, save the model, and pass that as --model."

# peft switches each variant on by a key of this form, or by one of `_KINDS`. It passes over other tools' labels.
_VARIANT = re.compile(r"use_(?!rslora$).*|(?!eva_|runtime_).*_config")
# The others, such as PiSSA, take the adapter's first values out of the base weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_KINDS = {
    "use_dora": "a DoRA adapter",
    "use_qalora": "a QA-LoRA adapter",
    "alora_invocation_tokens": "an activated LoRA",
    "lora_bias": "a LoRA with biases of its own",
    "layer_replication": "a LoRA on repeated layers",
}


def _compiles(pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None


_Pattern = Annotated[str, AfterValidator(_compiles)]


class LoraConfig(Record):
    model_config = ConfigDict(extra="ignore")

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[_Pattern, PositiveInt] | None = None
    alpha_pattern: dict[_Pattern, float] | None = None
    target_modules: _Pattern | list[str] | None = None
    exclude_modules: _Pattern | list[str] | None = None
    target_parameters: list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, files: Files) -> Self:
        if not files.find(CONFIG):
            raise SparkportError(f"{files.location} has no {CONFIG}. Pass the folder that peft saved the adapter in.")
        keys = read_object(files, CONFIG)
        if "peft_type" not in keys:
            raise SparkportError(
                f"{files.location} is {'an MLX' if 'lora_parameters' in keys else 'no PEFT'} adapter, and sparkport "
                "merges PEFT's LoRA alone. Fuse it with the tool that trained it, and pass the result as --model."
            )
        if kind := cls._other_kind(keys):
            raise SparkportError(f"{files.location} is {kind}, and sparkport merges plain LoRA alone. {MERGE_IT}")
        return cls.parse(keys, f"The {CONFIG} of {files.location}", "Correct it.")

    def targets(self, module: str) -> bool:
        """Return whether peft puts a LoRA on the module. It loads no stored tensor for any other."""
        if _matches(self.exclude_modules, module):
            return False
        if self.target_modules in (None, "all-linear") or (self.ensure_weight_tying and module.endswith("lm_head")):
            return True
        if isinstance(self.target_modules, str) or module in (self.target_modules or ()):
            return _matches(self.target_modules, module)
        layers, number = self.layers_to_transform, re.search(r"\.(\d+)\.", module)
        layers = [layers] if isinstance(layers, int) else layers
        return _matches(self.target_modules, module) and (
            not layers or (number is not None and int(number[1]) in layers)
        )

    def parameters(self, module: str) -> list[str]:
        """Return the module's parameters that have a LoRA of their own, in the order in which peft wraps them."""
        names = ("gate_up_proj", "down_proj") if module.endswith(".experts") else ("weight",)
        return [f"{module}.{name}" for name in names if _matches(self.target_parameters, f"{module}.{name}")]

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def copies(self, module: str) -> bool:
        """Return whether a copy of the module was trained, which a tied partner does not follow."""
        return not self.ensure_weight_tying and module.endswith(tuple(self.modules_to_save or ()))

    def trained_tokens(self, module: str) -> list[int]:
        indices = self.trainable_token_indices or []
        if isinstance(indices, list):
            return indices
        return next((ids for name, ids in indices.items() if module.endswith(name)), next(iter(indices.values())))

    @classmethod
    def _other_kind(cls, keys: dict[str, Any]) -> str | None:
        if keys["peft_type"] != "LORA":
            return f"an adapter of the type {keys['peft_type']}"
        if (start := keys.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            return f"a LoRA that changed its base at the start (init_lora_weights is {start!r})"
        other = next((key for key, value in keys.items() if value and (key in _KINDS or _VARIANT.fullmatch(key))), None)
        return other and f"{_KINDS.get(other, 'a variant of LoRA')} ({other})"


def _matches(wanted: str | list[str] | None, name: str) -> bool:
    """Return whether `name` matches a regular expression, or ends with one of a list of names."""
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, name))
    return any(f".{name}".endswith(f".{ending}") for ending in wanted or ())


def _by_pattern(patterns: dict[str, Any] | None, module: str, otherwise: Any) -> Any:
    matching = (value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matching, otherwise)
