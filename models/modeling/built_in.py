"""The reference that runs no code of the checkpoint's: transformers' class, or ours for Spark."""

from copy import deepcopy
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from sparkport.models.architectures.inert_keys import INERT_KEYS, STORAGE_KEYS
from sparkport.models.architectures.places import MODULES
from sparkport.models.checkpoint import Checkpoint
from sparkport.models.modeling.lazy_model import LazyModel
from sparkport.models.modeling.spark import SparkConfig, SparkForCausalLM
from sparkport.runtime.errors import SparkportError

_NULL_IS_A_CHOICE = ("num_key_value_heads", "sliding_window", "per_layer_config")


def built_in_model(checkpoint: Checkpoint) -> LazyModel:
    # From the config's own keys and not from the spec, so that a misread config shows as a difference.
    skipped = (INERT_KEYS | STORAGE_KEYS) - type(checkpoint.architecture).model_fields.keys()
    keys = {
        key: deepcopy(value)
        for key, value in checkpoint.text_config.items()
        if key not in skipped and (value is not None or key in _NULL_IS_A_CHOICE)
    }
    if checkpoint.spec.architecture == SparkConfig.model_type:
        config, model_class, modules = SparkConfig(**keys), SparkForCausalLM, MODULES
    else:
        config, modules = _transformers_config(checkpoint, keys), checkpoint.architecture.modules
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config._attn_implementation, config._experts_implementation = "sdpa", "eager"
    return LazyModel(checkpoint, lambda: model_class(config), modules)


def _transformers_config(checkpoint: Checkpoint, keys: dict[str, Any]) -> Any:
    no_tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))  # the defaults may be out of range
    try:
        return CONFIG_MAPPING[checkpoint.spec.architecture](**keys, **no_tokens)
    except Exception as error:  # its validators share no base class
        reason = " ".join(str(error).split()).rstrip(".")
        raise SparkportError(f"transformers rejects the config of {checkpoint.name}: {reason}. Correct it.") from None
