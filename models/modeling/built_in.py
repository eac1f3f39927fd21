"""The reference that runs no code of the checkpoint's: transformers' class, or ours for Spark."""

from copy import deepcopy
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from sparkport.models.architectures.base import MODULES
from sparkport.models.checkpoint import Checkpoint
from sparkport.models.modeling.lazy_model import LazyModel
from sparkport.models.modeling.spark import SparkConfig, SparkForCausalLM
from sparkport.runtime.errors import SparkportError


def built_in_model(checkpoint: Checkpoint) -> LazyModel:
    # From the config's own keys and not from the spec, so that a misread config shows as a difference.
    known = type(checkpoint.architecture).model_fields
    keys = {key: deepcopy(value) for key, value in checkpoint.config.items() if key in known and value is not None}
    if checkpoint.spec.architecture == SparkConfig.model_type:
        config, model_class = SparkConfig(**keys), SparkForCausalLM
    else:
        config = _transformers_config(checkpoint, keys)
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config._attn_implementation = "sdpa"
    return LazyModel(checkpoint, lambda: model_class(config), MODULES)


def _transformers_config(checkpoint: Checkpoint, keys: dict[str, Any]) -> Any:
    # For these two, null is a choice and not a missing key. The length only has to exceed llama3's original one.
    nulls = {key: None for key in ("num_key_value_heads", "sliding_window") if checkpoint.config.get(key, 0) is None}
    try:
        return CONFIG_MAPPING[checkpoint.spec.architecture](**keys, **nulls, max_position_embeddings=1 << 30)
    except Exception as error:  # its validators share no base class
        reason = " ".join(str(error).split()).rstrip(".")
        raise SparkportError(f"transformers rejects the config of {checkpoint.name}: {reason}. Correct it.") from None
