"""llama.cpp's names for architectures and tensors."""

import re

from sparkport.models.architectures import family_of
from sparkport.models.architectures.base import Architecture
from sparkport.models.architectures.places import parameter_name
from sparkport.runtime.errors import SparkportError

_SPELT_ALIKE = ("spark2_5", "llama", "smollm3", "phi3", "qwen2", "qwen3", "granite", "granitemoe", "gemma3", "gemma4")
_ARCHITECTURES = {name: name for name in _SPELT_ALIKE} | {"qwen3moe": "qwen3_moe", "qwen35": "qwen3_5", "lfm2": "lfm2"}
_MODULES = {
    "token_embd": "embedding",
    "output_norm": "final_norm",
    "output": "head",
    "attn_norm": "attn_norm",
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_qkv": "q_proj",
    "attn_q_norm": "q_norm",
    "attn_k_norm": "k_norm",
    "attn_gate": "g_proj",
    "attn_output": "o_proj",
    "post_attention_norm": "attn_post_norm",
    "ffn_norm": "mlp_norm",
    "ffn_gate": "gate_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
    "post_ffw_norm": "mlp_post_norm",
    "ffn_gate_inp": "router",
    "ffn_gate_inp.scale": "router_norm",
    "ffn_gate_up_exps": "expert_gate",
    "ffn_down_exps": "expert_down",
    "ffn_down_exps.scale": "expert_scale",
    "post_ffw_norm_1": "dense_post_norm",
    "pre_ffw_norm_2": "experts_norm",
    "post_ffw_norm_2": "experts_post_norm",
    "layer_output_scale": "layer_scalar",
    "per_layer_token_embd": "side_table",
    "per_layer_model_proj": "side_proj",
    "per_layer_proj_norm": "side_proj_norm",
    "inp_gate": "side_gate",
    "proj": "side_up",
    "post_norm": "side_norm",
    "token_embd_norm": "final_norm",
    **{f"shortconv.{name}": name for name in ("in_proj", "conv", "out_proj")},
}
_QWEN35 = _MODULES | {
    "post_attention_norm": "mlp_norm",
    "attn_qkv": "conv_in",
    "attn_gate": "z_proj",
    "ssm_beta": "beta_proj",
    "ssm_alpha": "decay_proj",
    "ssm_conv1d": "conv",
    "ssm_a": "decay_rate",
    "ssm_dt": "decay_bias",
    "ssm_norm": "delta_normed",
    "ssm_out": "out_proj",
}
_STACKS = {"ffn_gate_exps": "gate_proj", "ffn_up_exps": "up_proj"}
_TENSOR = re.compile(r"(?:blk\.(\d{1,9})\.)?((?:shortconv\.)?\w+(?:\.scale)?)(?:\.(weight|bias))?")


def family_in_gguf(architecture: str, where: str) -> type[Architecture]:
    if architecture not in _ARCHITECTURES:
        raise SparkportError(
            f"{where}: the architecture {architecture!r} is not supported in GGUF form, as {', '.join(_ARCHITECTURES)} "
            "are. Pass the model's Hugging Face folder."
        )
    return family_of(_ARCHITECTURES[architecture], where)


def hugging_face_name(name: str, family: type[Architecture], where: str) -> str:
    layer, module, parameter = match.groups() if (match := _TENSOR.fullmatch(name)) else ("", "", "")
    if layer and family.stacked and module in _STACKS:
        return f"model.layers.{layer}.{family.stacked}.{_STACKS[module]}.{parameter}"
    modules = _QWEN35 if family.model_type == "qwen3_5_text" else _MODULES
    if modules.get(module) not in family.modules:
        raise SparkportError(
            f"{where} has a tensor, {name!r}, that is no part of {family.model_type} as sparkport implements it. "
            "Pass a plain model of that architecture."
        )
    return parameter_name(f"layer{layer}." * bool(layer) + f"{modules[module]}.{parameter}", family.modules)
