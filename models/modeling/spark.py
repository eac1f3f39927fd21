"""Spark-X2.5 as a transformers model, from Llama's parts where the two agree."""

from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, eager_attention_forward, rotate_half

_MASKS = {"full_attention": create_causal_mask, "sliding_attention": create_sliding_window_causal_mask}


class SparkConfig(PreTrainedConfig):
    model_type = "spark2_5"

    def __init__(self, **keys: Any) -> None:
        super().__init__()
        for key, value in ({"mlp_bias": False} | keys).items():
            setattr(self, key, value)


class SparkAttention(nn.Module):
    is_causal = True

    def __init__(self, config: SparkConfig, index: int) -> None:
        super().__init__()
        self.config, self.layer_idx = config, index
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        width, heads, size = config.hidden_size, config.num_attention_heads, config.head_dim
        self.q_proj = nn.Linear(width, heads * size, bias=False)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * size, bias=False)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * size, bias=False)
        self.o_proj = nn.Linear(heads * size, width, bias=False)
        if config.headwise_attn_output_gate:
            self.g_proj = nn.Linear(width, heads, bias=False)
            self.gate_fn = ACT2FN[config.gate_attn_act_mode]

    def forward(self, x: torch.Tensor, positions: torch.Tensor, mask: Any, cache: Cache | None) -> torch.Tensor:
        size = self.config.head_dim
        q, k, v = (
            proj(x).unflatten(-1, (-1, size)).transpose(1, 2) for proj in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = self._rotate(q, positions), self._rotate(k, positions)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        heads, _ = attend(self, q, k, v, mask, scaling=size**-0.5)  # [batch, T, H, D]
        if self.config.headwise_attn_output_gate:
            heads = heads * self.gate_fn(self.g_proj(x)).unsqueeze(-1)
        return self.o_proj(heads.flatten(2))

    def _rotate(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        rope = self.config.rope_parameters[self.config.layer_types[self.layer_idx]]
        dims = int(self.config.head_dim * rope["partial_rotary_factor"])
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims)
        angles = torch.outer(positions.float(), frequencies).repeat(1, 2)
        turned, kept = x[..., :dims], x[..., dims:]
        return torch.cat([turned * angles.cos() + rotate_half(turned) * angles.sin(), kept], dim=-1)


class SparkLayer(nn.Module):
    def __init__(self, config: SparkConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SparkAttention(config, index)
        self.post_attention_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = LlamaMLP(config)

    def forward(self, x: torch.Tensor, positions: torch.Tensor, mask: Any, cache: Cache | None) -> torch.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class SparkModel(nn.Module):
    def __init__(self, config: SparkConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(SparkLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, inputs_embeds: torch.Tensor, cache: Cache | None, use_cache: bool) -> BaseModelOutputWithPast:
        x = inputs_embeds
        positions = torch.arange(x.shape[1]) + (cache.get_seq_length() if cache is not None else 0)
        masks = {kind: _MASKS[kind](self.config, x, None, cache) for kind in set(self.config.layer_types)}
        for layer, kind in zip(self.layers, self.config.layer_types, strict=True):
            x = layer(x, positions, masks[kind], cache)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(x))


class SparkForCausalLM(PreTrainedModel):
    base_model_prefix = "model"
    _supports_sdpa = True
    _supports_attention_backend = True

    def __init__(self, config: SparkConfig) -> None:
        super().__init__(config)
        self.model = SparkModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, **inputs: Any) -> CausalLMOutput:
        return CausalLMOutput(logits=self.lm_head(self.model(**inputs).last_hidden_state))
