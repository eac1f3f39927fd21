"""What Gemma 3 and Gemma 4 share: norms after each branch, a scaled embedding, and sliding layers among full ones."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat

from sparkport.models.architectures.base import Architecture, LayerType, Length
from sparkport.models.architectures.places import MODULES
from sparkport.runtime.bundle.spec import Kind, Width


class Gemma(Architecture):
    """Gemma's common keys. Even the sizes have defaults, since a multimodal checkpoint's config leaves those out."""

    modules: ClassVar[dict[str, str]] = MODULES | {
        "attn_post_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_post_norm": "post_feedforward_layernorm",
    }

    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_attention_heads: Width = 8
    num_key_value_heads: Width = 4
    head_dim: Width = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: Length = 131072
    tie_word_embeddings: bool = True
    layer_types: list[LayerType] | None = None
    final_logit_softcapping: PositiveFloat | None = None

    def spec_fields(self) -> dict[str, Any]:
        return {
            "kv_heads": self.num_key_value_heads,
            "head_dim": self.head_dim,
            "activation": "gelu_tanh",
            "qk_norm": True,
            "post_norms": True,
            "embedding_scale": self.hidden_size**0.5,
            "logit_cap": self.final_logit_softcapping,
            "tied": self.tie_word_embeddings,
        }

    def layer_kinds(self, period: int) -> list[Kind]:
        """Return the layers' kinds as listed, or else with every `period`th layer full."""
        if self.layer_types is not None:
            return self.kinds(self.layer_types)
        return ["sw" if (layer + 1) % period else "full" for layer in range(self.num_hidden_layers)]
