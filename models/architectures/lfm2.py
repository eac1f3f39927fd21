"""LFM2: most layers are a gated short convolution, and the others are attention with norms on q and k."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from sparkport.models.architectures.llama import Llama
from sparkport.models.architectures.places import MODULES
from sparkport.models.architectures.rope_keys import Theta
from sparkport.runtime.bundle.spec import Kind, Width


class Lfm2(Llama):
    model_type: ClassVar[str] = "lfm2"
    modules: ClassVar[dict[str, str]] = {
        **MODULES,
        "final_norm": "model.embedding_norm",
        "attn_norm": "operator_norm",
        "mlp_norm": "ffn_norm",
        "q_norm": "self_attn.q_layernorm",
        "k_norm": "self_attn.k_layernorm",
        "o_proj": "self_attn.out_proj",
        "gate_proj": "feed_forward.w1",
        "up_proj": "feed_forward.w3",
        "down_proj": "feed_forward.w2",
        **{name: f"conv.{name}" for name in ("in_proj", "conv", "out_proj")},
    }

    intermediate_size: Width = 12288
    num_key_value_heads: Width | None = 8
    rms_norm_eps: PositiveFloat = 1e-5
    norm_eps: PositiveFloat = 1e-5
    rope_theta: Theta = 1e6
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None
    conv_bias: Literal[False] = False
    conv_L_cache: PositiveInt = 3
    block_ff_dim: Width | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: Width = 256
    full_attn_idxs: list[int] | None = None
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    num_heads: Width | None = None
    """The published configs repeat num_attention_heads here."""

    def spec_fields(self) -> dict[str, Any]:
        fields, width = super().spec_fields(), self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            width = int(2 * width / 3)
            if self.block_ffn_dim_multiplier is not None:
                width = (
                    -(-int(self.block_ffn_dim_multiplier * width) // self.block_multiple_of) * self.block_multiple_of
                )
        return fields | {
            "mlp": width,
            "eps": self.norm_eps,
            "rope": {"full": fields["rope"]["full"]},
            "tied": self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding,
            "qk_norm": True,
            "conv_taps": self.conv_L_cache,
        }

    def layer_kinds(self) -> list[Kind]:
        if self.layer_types is not None:
            return self.kinds(self.layer_types)
        layers = range(self.num_hidden_layers)
        return ["full" if self.full_attn_idxs is None or layer in self.full_attn_idxs else "conv" for layer in layers]
