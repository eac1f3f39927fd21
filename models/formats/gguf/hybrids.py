"""The configs of Qwen3.5 and LFM2, from a GGUF file's metadata."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from sparkport.models.formats.gguf.metadata import Uniform, Unscaled
from sparkport.models.formats.gguf.reader import GgufReader
from sparkport.runtime.bundle.spec import Width


class Qwen35(Uniform, Unscaled):
    ssm__conv_kernel: PositiveInt
    ssm__state_size: Width
    ssm__group_count: Width
    ssm__time_step_rank: Width
    ssm__inner_size: Width
    rope__dimension_sections: list[int] | None = None
    full_attention_interval: PositiveInt = 4
    attention__recurrent_layers: list[bool] | None = None
    nextn_predict_layers: NonNegativeInt = 0
    """Blocks at the end that predict further tokens, and are no part of the model itself."""

    def config(self, reader: GgufReader) -> dict[str, Any]:
        layers = self.block_count - self.nextn_predict_layers
        linear = self.attention__recurrent_layers or [(i + 1) % self.full_attention_interval > 0 for i in range(layers)]
        share = self.share_of_head(self.rope__dimension_count or self.head_dim // 4)
        return super().config(reader) | {
            "num_hidden_layers": layers,
            "layer_types": ["linear_attention" if recurrent else "full_attention" for recurrent in linear[:layers]],
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": self.rope__freq_base,
                "partial_rotary_factor": share,
            },
            "linear_conv_kernel_dim": self.ssm__conv_kernel,
            "linear_key_head_dim": self.ssm__state_size,
            "linear_num_key_heads": self.ssm__group_count,
            "linear_num_value_heads": self.ssm__time_step_rank,
            "linear_value_head_dim": self.ssm__inner_size // self.ssm__time_step_rank,
        }


class Lfm2(Unscaled):
    feed_forward_length: Width
    attention__head_count_kv: list[NonNegativeInt]
    """It is 0 for each layer that is a convolution."""
    shortconv__l_cache: PositiveInt

    def config(self, reader: GgufReader) -> dict[str, Any]:
        return super().config(reader) | {
            "intermediate_size": self.feed_forward_length,
            "block_auto_adjust_ff_dim": False,
            "num_key_value_heads": max(self.attention__head_count_kv, default=0),
            "layer_types": ["full_attention" if heads else "conv" for heads in self.attention__head_count_kv],
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope__freq_base},
            "conv_L_cache": self.shortconv__l_cache,
            "norm_eps": self.attention__layer_norm_rms_epsilon,
        }
