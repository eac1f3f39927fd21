"""The text model of Gemma 3."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from sparkport.models.architectures.base import KINDS, Layers, LayerType, Vocab
from sparkport.models.architectures.gemma import Gemma
from sparkport.models.architectures.rope_keys import RopeKeys, Theta


class Gemma3(Gemma):
    model_type: ClassVar[str] = "gemma3_text"

    vocab_size: Vocab = 262208
    num_hidden_layers: Layers = 26
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: int | None = 4096
    sliding_window_pattern: PositiveInt = 6
    rope_theta: Theta = 1e6
    rope_local_base_freq: Theta = 1e4
    rope_scaling: RopeKeys | None = None
    rope_parameters: dict[LayerType, RopeKeys | None] | None = None
    use_bidirectional_attention: Literal[False] | None = False
    attn_logit_softcapping: float | None = None
    """transformers stores this, and never applies it."""

    def spec_fields(self) -> dict[str, Any]:
        return super().spec_fields() | {
            "kinds": self.layer_kinds(self.sliding_window_pattern),
            "window": self.sliding_window,
            "rope": {kind: self._rope(layer_type) for layer_type, kind in KINDS.items()},
            "score_scale": self.query_pre_attn_scalar**-0.5,
            "norm_offset": True,
        }

    def _rope(self, layer_type: LayerType) -> dict[str, Any]:
        keys, theta = (self.rope_parameters or {}).get(layer_type) or RopeKeys.model_validate({}), self.rope_theta
        if layer_type == "sliding_attention":
            theta = self.rope_local_base_freq
        elif self.rope_scaling:
            keys = keys.replace(**self.rope_scaling.model_dump(exclude_unset=True))
        if keys.partial_rotary_factor not in (None, 1) or keys.rope_type not in ("default", "linear"):
            raise ValueError("Gemma 3 rotates whole heads, with linear scaling or none")
        return keys.rope(self.head_dim, theta, self.max_position_embeddings)
