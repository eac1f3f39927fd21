"""The reference that runs no code of the checkpoint's: transformers' class, or ours for Spark."""

from copy import deepcopy
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from models.architectures.base import MODULES
from models.checkpoint import Checkpoint
from models.modeling.lazy_model import LazyModel
from models.modeling.spark import SparkConfig, SparkForCausalLM


def built_in_model(checkpoint: Checkpoint) -> LazyModel:
    # From the config's own keys and not from the spec, so that a misread config shows as a difference.
    known = type(checkpoint.architecture).model_fields
    keys: dict[str, Any] = {key: deepcopy(value) for key, value in checkpoint.config.items() if key in known}
    if checkpoint.spec.architecture == SparkConfig.model_type:
        config, model_class = SparkConfig(**keys), SparkForCausalLM
    else:
        config = CONFIG_MAPPING[checkpoint.spec.architecture](**keys, max_position_embeddings=1 << 30)
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config._attn_implementation = "sdpa"
    return LazyModel(checkpoint, lambda: model_class(config), MODULES)
