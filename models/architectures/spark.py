"""Spark-X2.5. Its implementations disagree on defaults, so every key is required."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat

from sparkport.models.architectures.base import KINDS, Architecture, Keys, LayerType
from sparkport.models.architectures.places import MODULES
from sparkport.runtime.bundle.spec import Width


class SparkRope(Keys):
    rope_theta: PositiveFloat
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)]
    rope_type: Literal["default"] = "default"


class Spark(Architecture):
    model_type: ClassVar[str] = "spark2_5"
    modules: ClassVar[dict[str, str]] = {
        **MODULES,
        **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "self_attn.q_k_v_proj"),
        "o_proj": "self_attn.out_proj",
        "embedding": "model.embedding",
    }
    renamed: ClassVar[dict[str, str]] = {"model.embedding": "model.embed_tokens"}
    in_transformers: ClassVar[bool] = False

    num_key_value_heads: Width
    head_dim: Width
    hidden_act: Literal["gelu"]
    headwise_attn_output_gate: bool
    gate_attn_act_mode: Literal["sigmoid", "silu"]
    layer_types: list[LayerType]
    sliding_window: int | None
    rope_parameters: dict[LayerType, SparkRope]
    tie_word_embeddings: bool

    def spec_fields(self) -> dict[str, Any]:
        return {
            "kv_heads": self.num_key_value_heads,
            "head_dim": self.head_dim,
            "kinds": self.kinds(self.layer_types),
            "window": self.sliding_window,
            "rope": {
                KINDS[layer_type]: {"dims": int(self.head_dim * rope.partial_rotary_factor), "theta": rope.rope_theta}
                for layer_type, rope in self.rope_parameters.items()
            },
            "activation": self.hidden_act,
            "attn_gate": self.gate_attn_act_mode if self.headwise_attn_output_gate else None,
            "tied": self.tie_word_embeddings,
        }
