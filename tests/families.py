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
_LINEAR = "linear_attention"
_QWEN35 = {
    "model_type": "qwen3_5_text",
    "head_dim": 32,
    "layer_types": [_LINEAR, _LINEAR, _FULL, _LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}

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
    "qwen3_5": _QWEN35,
    "qwen3_5_multimodal": _QWEN35
    | {"linear_num_key_heads": 4, "inside": {"model_type": "qwen3_5", "vision_config": _QWEN_TOWER}},
    "lfm2": {"model_type": "lfm2", "layer_types": ["conv", "conv", _FULL, "conv"], "block_multiple_of": 32},
}
HYBRIDS = ("qwen3_5", "qwen3_5_multimodal", "lfm2")


def config_of(family, **overrides):
    keys = deepcopy(_COMMON | FAMILIES[family] | overrides)
    outer = keys.pop("inside", None)
    return outer | {"text_config": keys} if outer else keys


def write_model(folder, family, *, seed=0, dtype="bfloat16", edit=None, **overrides):
    """Save a model with random gains and scalars and the tiny tokenizer. `edit(model)` may change its weights first."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    keys = config_of(family, **overrides)
    # For Qwen3.5, the class of causal models would leave the vision tower out.
    auto = AutoModelForImageTextToText if keys["model_type"] == "qwen3_5" else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(**keys))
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
    if name.endswith("dt_bias"):  # from a memory of a token or two to one of hundreds
        tensor.copy_(tensor.new_tensor([-7.0, -4.0, -2.0, 0.0]).repeat(len(tensor))[: len(tensor)])
    elif model_type.startswith(("gemma3", "qwen3_5")) and not name.endswith("linear_attn.norm.weight"):
        tensor -= 1
    if model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
        tensor *= len(tensor) ** -0.5
