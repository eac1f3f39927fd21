"""Phi-3, Phi-3.5 and Phi-4-mini: Mistral with fused matrices, and optionally LongRoPE on a part of each head."""

from typing import ClassVar, Literal

from sparkport.models.architectures.base import Length
from sparkport.models.architectures.mistral import Mistral
from sparkport.models.architectures.places import MODULES
from sparkport.models.architectures.rope_keys import RopeKeys
from sparkport.runtime.bundle.spec import Width


class Phi3(Mistral):
    model_type: ClassVar[str] = "phi3"
    modules: ClassVar[dict[str, str]] = {
        **MODULES,
        **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "self_attn.qkv_proj"),
        **dict.fromkeys(("gate_proj", "up_proj"), "mlp.gate_up_proj"),
    }

    num_key_value_heads: Width | None = None
    sliding_window: int | None = None
    max_position_embeddings: Length = 4096
    original_max_position_embeddings: Length = 4096
    # Phi-4-mini has these beside code of its own. At these values they do nothing.
    full_attn_mod: Literal[1] = 1
    interpolate_factor: Literal[1] = 1
    lm_head_bias: Literal[False] = False

    def rotary_dims(self, head_dim: int, fraction: float) -> int:
        return int(head_dim * fraction)

    def rope_keys(self) -> RopeKeys:
        keys = super().rope_keys()
        if keys.rope_type not in ("default", "longrope", "su", "yarn"):  # the last two are LongRoPE's early names
            raise ValueError(f"Phi has no {keys.rope_type} scaling")
        return keys if keys.rope_type == "default" else keys.replace(rope_type="longrope")
