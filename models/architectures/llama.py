"""Llama, and the models that use its class, such as SmolLM2. Most families are written as changes to it."""

from typing import Any, ClassVar, Literal

from sparkport.models.architectures.base import Architecture, Length
from sparkport.models.architectures.rope_keys import Fraction, RopeKeys, Theta
from sparkport.runtime.bundle.spec import Kind, Width


class Llama(Architecture):
    model_type: ClassVar[str] = "llama"

    num_key_value_heads: Width | None = None
    head_dim: Width | None = None
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    rope_theta: Theta = 10000.0
    rope_scaling: RopeKeys | None = None
    rope_parameters: RopeKeys | None = None
    rope_interleaved: Literal[False] = False
    partial_rotary_factor: Fraction | None = None
    original_max_position_embeddings: Length | None = None

    def spec_fields(self) -> dict[str, Any]:
        head_dim, kinds = self.head_dim or self.hidden_size // self.num_attention_heads, self.layer_kinds()
        keys = self.rope_keys()
        dims = self.rotary_dims(head_dim, keys.partial_rotary_factor or self.partial_rotary_factor or 1)
        rope = keys.rope(dims, self.rope_theta, self.max_position_embeddings)
        return {
            "kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": head_dim,
            "kinds": kinds,
            "window": self.window() if "sw" in kinds else None,
            "rope": dict.fromkeys(("full", *kinds), rope),
            "activation": self.hidden_act,
            "tied": self.tie_word_embeddings,
        }

    def window(self) -> int | None:
        return None

    def layer_kinds(self) -> list[Kind]:
        kind: Kind = "full" if self.window() is None else "sw"
        return [kind] * self.num_hidden_layers

    def rotary_dims(self, head_dim: int, fraction: float) -> int:
        if fraction != 1:
            raise ValueError(f"{self.model_type} rotates whole heads, and has no partial_rotary_factor")
        return head_dim

    def rope_keys(self) -> RopeKeys:
        keys = self.rope_scaling or self.rope_parameters or RopeKeys.model_validate({})
        original = self.original_max_position_embeddings or keys.original_max_position_embeddings
        return keys.replace(original_max_position_embeddings=original)

    def max_context(self) -> int | None:
        keys, longest = self.rope_keys(), self.max_position_embeddings
        if keys.rope_type != "yarn" or not (keys.factor and longest):
            return longest
        # People turn YaRN on by adding its keys, and leave the length as it was.
        return max(longest, int(keys.factor * (keys.original_max_position_embeddings or longest)))
