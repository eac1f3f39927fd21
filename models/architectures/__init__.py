"""The model families, one file each."""

from typing import Any

from sparkport.models.architectures.base import Architecture
from sparkport.models.architectures.llama import Llama
from sparkport.models.architectures.qwen2 import Qwen2
from sparkport.models.architectures.qwen3 import Qwen3
from sparkport.models.architectures.spark import Spark
from sparkport.runtime.errors import SparkportError

ARCHITECTURES: dict[str, type[Architecture]] = {family.model_type: family for family in (Spark, Llama, Qwen2, Qwen3)}


def family_of(model_type: Any, what: str) -> type[Architecture]:
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise SparkportError(
            f"{what}: the architecture {model_type!r} is not supported. Pass a model of one of these: "
            f"{', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type]


def read_architecture(config: Any, what: str) -> Architecture:
    """Check a Hugging Face config. `what` names it in messages."""
    if isinstance(config, dict) and "peft_type" in config:
        raise SparkportError(f"{what} describes a LoRA adapter, not a model. Merge it into its base model first.")
    if not isinstance(config, dict) or "model_type" not in config:
        raise SparkportError(f"{what} is not a model's config: it has no model_type. Pass the model's config.json.")
    return family_of(config["model_type"], what).from_config(config, what)
