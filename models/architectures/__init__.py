"""The model families, one file each."""

from typing import Any

from sparkport.models.architectures.base import Architecture
from sparkport.models.architectures.gemma3 import Gemma3
from sparkport.models.architectures.gemma4 import Gemma4
from sparkport.models.architectures.granite import Granite, GraniteMoe
from sparkport.models.architectures.lfm2 import Lfm2
from sparkport.models.architectures.llama import Llama
from sparkport.models.architectures.mistral import Mistral
from sparkport.models.architectures.phi3 import Phi3
from sparkport.models.architectures.qwen2 import Qwen2
from sparkport.models.architectures.qwen3 import Qwen3
from sparkport.models.architectures.qwen3_5 import Qwen35
from sparkport.models.architectures.qwen3_moe import Qwen3Moe
from sparkport.models.architectures.smollm3 import SmolLM3
from sparkport.models.architectures.spark import Spark
from sparkport.runtime.errors import SparkportError

_QWEN, _GEMMA = (Qwen2, Qwen3, Qwen3Moe, Qwen35), (Gemma3, Gemma4)
ARCHITECTURES: dict[str, type[Architecture]] = {
    family.model_type: family
    for family in (Spark, Llama, Mistral, SmolLM3, Phi3, *_QWEN, Granite, GraniteMoe, *_GEMMA, Lfm2)
}

_MULTIMODAL: dict[str, type[Architecture]] = {"gemma3": Gemma3, "gemma4": Gemma4, "qwen3_5": Qwen35}


def family_of(model_type: Any, what: str) -> type[Architecture]:
    if isinstance(model_type, str) and (family := ARCHITECTURES.get(model_type) or _MULTIMODAL.get(model_type)):
        return family
    raise SparkportError(
        f"{what}: the architecture {model_type!r} is not supported. "
        f"Pass a model of one of these: {', '.join(ARCHITECTURES)}. A packed INT4 or MLX copy of any text model that "
        "transformers loads can still be checked: sparkport gate FOLDER --source ORIGINAL."
    )


def text_config(config: Any, what: str) -> dict[str, Any]:
    """Return the keys of a config's text model, as that model runs inside it. Messages call the config `what`."""
    if isinstance(config, dict) and "peft_type" in config:
        raise SparkportError(f"{what} describes a LoRA adapter. Pass it as --adapter, and its base model as --model.")
    if not isinstance(config, dict) or "model_type" not in config:
        raise SparkportError(f"{what} is not a model's config: it has no model_type. Pass the model's config.json.")
    family = family_of(config["model_type"], what)
    if config["model_type"] not in _MULTIMODAL:
        return config
    if not isinstance(config.get("text_config"), dict):
        raise SparkportError(f"{what} has no text_config. Pass the model's own config.json.")
    outer = {
        "model_type": family.model_type,
        "tie_word_embeddings": bool(config.get("tie_word_embeddings", family is not Qwen35)),
        "auto_map": config.get("auto_map"),
    }
    if family is Gemma3:  # its multimodal class has a head of its own, with no cap
        outer["final_logit_softcapping"] = None
    return config["text_config"] | outer


def read_architecture(config: Any, what: str) -> Architecture:
    """Check a Hugging Face config."""
    keys = text_config(config, what)
    return ARCHITECTURES[keys["model_type"]].from_config(keys, what)
