"""A checkpoint's modelling code with the habits of transformers 4.57. The tests copy it into a checkpoint."""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

ACTIVATION = nn.functional.gelu


class OldConfig(PretrainedConfig):
    model_type = "spark2_5"

    def __init__(self, rope_parameters=None, **keys):
        self.rope_parameters, self.max_position_embeddings = rope_parameters, 4096
        super().__init__(**keys)


class OldLayer(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        self.config, self.index, self.layer_type = config, index, config.layer_types[index]
        width, heads, mlp = config.hidden_size, config.num_attention_heads, config.intermediate_size
        self.split = [heads, config.num_key_value_heads, config.num_key_value_heads]
        self.input_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.self_attn, self.mlp = nn.Module(), nn.Module()
        self.self_attn.q_k_v_proj = nn.Linear(width, sum(self.split) * config.head_dim, bias=False)
        self.self_attn.g_proj = nn.Linear(width, heads, bias=False)
        self.self_attn.out_proj = nn.Linear(heads * config.head_dim, width, bias=False)
        self.mlp.gate_proj, self.mlp.up_proj = nn.Linear(width, mlp, bias=False), nn.Linear(width, mlp, bias=False)
        self.mlp.down_proj = nn.Linear(mlp, width, bias=False)

    def turn(self, x, positions):
        rope = self.config.rope_parameters[self.layer_type]
        half = int(x.shape[-1] * rope["partial_rotary_factor"]) // 2
        angles = positions[:, None] * rope["rope_theta"] ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    def forward(self, hidden_states, attention_mask, past_key_values, cache_position):
        h = self.input_layernorm(hidden_states)
        fused = self.self_attn.q_k_v_proj(h).unflatten(-1, (-1, self.config.head_dim))
        q, k, v = fused.transpose(1, 2).split(self.split, 1)
        q, k = self.turn(q, cache_position), self.turn(k, cache_position)
        if past_key_values is not None:
            k, v = past_key_values.update(k, v, self.index, {"cache_position": cache_position})
        heads = nn.functional.scaled_dot_product_attention(q, k, v, attention_mask, enable_gqa=True).transpose(1, 2)
        x = hidden_states + self.self_attn.out_proj((heads * self.self_attn.g_proj(h).sigmoid()[..., None]).flatten(2))
        h = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(ACTIVATION(self.mlp.gate_proj(h)) * self.mlp.up_proj(h))


class OldModel(PreTrainedModel):
    config_class = OldConfig

    def __init__(self, config):
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(OldLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_init()

    def forward(self, inputs_embeds, past_key_values=None, use_cache=None):
        positions = torch.arange(inputs_embeds.shape[1]) + (past_key_values.get_seq_length() if use_cache else 0)
        keywords = {
            "config": self.config,
            "input_embeds": inputs_embeds,
            "attention_mask": None,
            "cache_position": positions,
            "past_key_values": past_key_values,
            "position_ids": positions[None],
        }
        masks = {
            "full_attention": create_causal_mask(**keywords),
            "sliding_attention": create_sliding_window_causal_mask(**keywords),
        }
        x = inputs_embeds
        for layer in self.layers:
            x = layer(x, masks[layer.layer_type], past_key_values=past_key_values, cache_position=positions)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(x), past_key_values=past_key_values)


class OldForCausalLM(PreTrainedModel):
    config_class = OldConfig
    base_model_prefix = "model"
    _tied_weights_keys = ["lm_head.weight"]

    def __init__(self, config):
        super().__init__(config)
        self.model = OldModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, **inputs):
        head = self.model.embedding if self.config.tie_word_embeddings else self.lm_head
        return CausalLMOutputWithPast(logits=self.model(**inputs).last_hidden_state @ head.weight.T)
