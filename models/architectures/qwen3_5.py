"""The text model of Qwen3.5: most layers follow the gated delta rule, and the others are gated attention."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from sparkport.models.architectures.base import Layers, Vocab
from sparkport.models.architectures.llama import Llama
from sparkport.models.architectures.places import MODULES
from sparkport.models.architectures.rope_keys import Fraction, RopeKeys
from sparkport.runtime.bundle.spec import Kind, Width

_DELTA = {
    "conv_in": "in_proj_qkv",
    "z_proj": "in_proj_z",
    "beta_proj": "in_proj_b",
    "decay_proj": "in_proj_a",
    "conv": "conv1d",
    "decay_rate": "A_log",
    "decay_bias": "dt_bias",
    "delta_normed": "norm",
    "out_proj": "out_proj",
}


class MultimodalRope(RopeKeys):
    """The rotary keys of Qwen3.5. Text has the same position on all three axes, so the sections change nothing."""

    mrope_section: list[NonNegativeInt] | None = None
    mrope_interleaved: bool | None = None


class Qwen35(Llama):
    model_type: ClassVar[str] = "qwen3_5_text"
    modules: ClassVar[dict[str, str]] = MODULES | {name: f"linear_attn.{module}" for name, module in _DELTA.items()}

    vocab_size: Vocab = 248320
    num_hidden_layers: Layers = 32
    num_key_value_heads: Width | None = 4
    head_dim: Width = 256
    rms_norm_eps: PositiveFloat = 1e-6
    rope_scaling: MultimodalRope | None = None
    rope_parameters: MultimodalRope | None = None
    partial_rotary_factor: Fraction = 0.25
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: Width = 128
    linear_value_head_dim: Width = 128
    linear_num_key_heads: Width = 16
    linear_num_value_heads: Width = 32
    # The published configs have these, which transformers never reads. The next-token module is left out.
    attn_output_gate: Literal[True] = True
    mlp_only_layers: list[int] = []
    mamba_ssm_dtype: str | None = None
    mtp_num_hidden_layers: int | None = None
    mtp_use_dedicated_embeddings: bool | None = None

    def spec_fields(self) -> dict[str, Any]:
        fields, heads = (
            super().spec_fields(),
            {"key_heads": self.linear_num_key_heads, "value_heads": self.linear_num_value_heads},
        )
        return fields | {
            "rope": {"full": fields["rope"]["full"]},
            "qk_norm": True,
            "norm_offset": True,
            "gate_in_query": True,
            "conv_taps": self.linear_conv_kernel_dim,
            "delta": heads | {"key_dim": self.linear_key_head_dim, "value_dim": self.linear_value_head_dim},
        }

    def layer_kinds(self) -> list[Kind]:
        if self.layer_types is not None:
            return self.kinds(self.layer_types)
        return ["delta" if (i + 1) % self.full_attention_interval else "full" for i in range(self.num_hidden_layers)]

    def rotary_dims(self, head_dim: int, fraction: float) -> int:
        return int(head_dim * fraction)
