"""Tiny models of each family, made and saved by transformers itself. A new family is one entry of `FAMILIES`."""

from copy import deepcopy
from pathlib import Path

from tests.tiny import write_tokenizer

_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {"head_dim": 32, "sliding_window": 8, "layer_types": [_SLIDING, _FULL] * 2, "final_logit_softcapping": 6.0}
_GEMMA3 = _GEMMA | {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 24,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4 = _GEMMA | {"model_type": "gemma4_text", "global_head_dim": 64, "hidden_size_per_layer_input": 0}
_E2B = _GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _SLIDING, _FULL] * 2,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 300,
}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.05, 1.1, 1.3, 1.7, 2.1],
    "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}

FAMILIES = {
    "mistral": {"model_type": "mistral", "head_dim": 32, "sliding_window": 8},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8},
    "phi3": {"model_type": "phi3", "sliding_window": 8},
    "phi4": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "rope_scaling": _LONGROPE,
        "original_max_position_embeddings": 512,
        "sliding_window": 262144,
        "tie_word_embeddings": True,
    },
    "qwen3_yarn": {
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_scaling": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256},
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "head_dim": 32,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [2],
    },
    "granite": _GRANITE | {"model_type": "granite"},
    "granitemoe": _GRANITE | {"model_type": "granitemoe", "intermediate_size": 32, "num_local_experts": 6},
    "gemma3": _GEMMA3,
    "gemma3_multimodal": _GEMMA3
    | {"inside": {"model_type": "gemma3", "vision_config": _TOWER | {"image_size": 28, "patch_size": 14}}},
    "gemma4": _GEMMA4,
    "gemma4_e2b": _E2B,
    "gemma4_multimodal": _E2B
    | {"inside": {"model_type": "gemma4", "vision_config": _TOWER | {"num_key_value_heads": 1, "head_dim": 16}}},
    "gemma4_moe": _GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
}


def config_of(family, **overrides):
    keys = deepcopy(_COMMON | FAMILIES[family] | overrides)
    outer = keys.pop("inside", None)
    return outer | {"text_config": keys} if outer else keys


def write_model(folder, family, *, seed=0, dtype="bfloat16", edit=None, **overrides):
    """Save a model with random gains and scalars and the tiny tokenizer. `edit(model)` may change its weights first."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    keys = config_of(family, **overrides)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                _draw(name, tensor, keys["model_type"], generator)
        if edit:
            edit(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    write_tokenizer(Path(folder))
    return Path(folder)


def _draw(name, tensor, model_type, generator):
    """Every stream and every score is of about unit size, as in a trained model."""
    if tensor.ndim > 1:
        is_table = name.endswith(("embed_tokens.weight", "lm_head.weight"))
        tensor.normal_(0, 0.3 if is_table else tensor.shape[-1] ** -0.5, generator=generator)
        return
    tensor.uniform_(0.6, 1.4, generator=generator)
    if model_type.startswith("gemma3"):
        tensor -= 1
    if model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
        tensor *= len(tensor) ** -0.5
