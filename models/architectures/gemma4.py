"""The text model of Gemma 4: E2B and E4B with shared K and V and side inputs, 26B-A4B with experts, and dense ones."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt

from sparkport.models.architectures.base import KINDS, Keys, Layers, LayerType, Vocab
from sparkport.models.architectures.gemma import Gemma
from sparkport.models.architectures.places import expert_modules
from sparkport.models.architectures.rope_keys import RopeKeys
from sparkport.runtime.bundle.spec import Kind, OptionalWidth, Width

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class LayerKeys(Keys):
    head_dim: Width | None = None
    num_key_value_heads: Width | None = None


class Gemma4(Gemma):
    model_type: ClassVar[str] = "gemma4_text"
    modules: ClassVar[dict[str, str]] = {
        **Gemma.modules,
        "layer_scalar": "layer_scalar",
        "side_table": "model.embed_tokens_per_layer",
        "side_proj": "model.per_layer_model_projection",
        "side_proj_norm": "model.per_layer_projection_norm",
        "side_gate": "per_layer_input_gate",
        "side_up": "per_layer_projection",
        "side_norm": "post_per_layer_input_norm",
        **expert_modules("router.proj", "experts"),
        "router_norm": "router.scale",
        "expert_scale": "router.per_expert_scale",
        "dense_post_norm": "post_feedforward_layernorm_1",
        "experts_norm": "pre_feedforward_layernorm_2",
        "experts_post_norm": "post_feedforward_layernorm_2",
    }
    stacked: ClassVar[str] = "experts.switch_glu"

    vocab_size: Vocab = 262144
    num_hidden_layers: Layers = 30
    sliding_window: int = 512
    rope_parameters: dict[LayerType, RopeKeys] | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Width = 512
    num_global_key_value_heads: Width | None = None
    per_layer_config: dict[str, LayerKeys] | None = None
    """The form in which transformers saves the two keys above."""
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: OptionalWidth = 256
    vocab_size_per_layer_input: NonNegativeInt = 262144
    enable_moe_block: bool = False
    num_experts: Width | None = None
    top_k_experts: Width | None = None
    moe_intermediate_size: Width | None = None

    def spec_fields(self) -> dict[str, Any]:
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError("vocab_size_per_layer_input differs from vocab_size")
        fields = super().spec_fields() | {"experts": self._experts()}
        kinds: list[Kind] = [*self.layer_kinds(6)[:-1], "full"]  # transformers forces the last
        usual = self.sizes(fields, experts=fields["experts"])
        sizes = [usual | self._own_heads(layer, kind) | self._sharing(layer, kinds) for layer, kind in enumerate(kinds)]
        widths = {kind: own["head_dim"] for kind, own in zip(kinds, sizes, strict=True)}
        if any(own["head_dim"] != widths[kind] for kind, own in zip(kinds, sizes, strict=True)):
            raise ValueError("per_layer_config gives layers of one type different head sizes")
        return fields | {
            "kinds": kinds,
            "window": self.sliding_window,
            "rope": {kind: self._rope(name, widths[kind]) for name, kind in KINDS.items() if kind in widths},
            "resized": {layer: own for layer, own in enumerate(sizes) if own != usual},
            "score_scale": 1.0,
            "v_norm": True,
            "layer_scalar": True,
            "side": self.hidden_size_per_layer_input or None,
        }

    def _experts(self) -> dict[str, Any] | None:
        sizes = {"count": self.num_experts, "chosen": self.top_k_experts, "width": self.moe_intermediate_size}
        return {**sizes, "own_norms": True} if self.enable_moe_block else None

    def _own_heads(self, layer: int, kind: Kind) -> dict[str, Any]:
        keys = LayerKeys()
        if "per_layer_config" in self.model_fields_set:
            keys = {int(index): own for index, own in (self.per_layer_config or {}).items()}.get(layer, keys)
        elif kind == "full":
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            keys = LayerKeys(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        own = {"head_dim": keys.head_dim, "kv_heads": keys.num_key_value_heads}
        return {name: value for name, value in own.items() if value}

    def _sharing(self, layer: int, kinds: list[Kind]) -> dict[str, Any]:
        """Return how a layer shares K and V.

        The last layers read those of the last one of their kind that has its own.
        """
        first_reader = len(kinds) - self.num_kv_shared_layers
        if layer < first_reader:
            return {"k_as_v": True} if self.attention_k_eq_v and kinds[layer] == "full" else {}
        owners = [owner for owner in range(first_reader) if kinds[owner] == kinds[layer]]
        if not owners:
            raise ValueError(f"num_kv_shared_layers leaves layer {layer} no K and V to read")
        return {"kv_from": owners[-1], "mlp": self.intermediate_size * (2 if self.use_double_wide_mlp else 1)}

    def _rope(self, layer_type: LayerType, head_dim: int) -> dict[str, Any]:
        by_type = self.rope_parameters
        keys = RopeKeys.model_validate(_ROPES[layer_type]) if by_type is None else by_type.get(layer_type)
        if keys is None or keys.rope_theta is None:
            raise ValueError(f"rope_parameters has no rope_theta for {layer_type}")
        if keys.rope_type not in ("default", "linear", "proportional"):
            raise ValueError(f"{keys.rope_type} scaling is not implemented for Gemma 4")
        rope = keys.rope(head_dim, keys.rope_theta, self.max_position_embeddings)
        if keys.partial_rotary_factor in (None, 1):
            return rope
        if keys.rope_type != "proportional":
            raise ValueError("only the proportional rope_type takes a partial_rotary_factor")
        return rope | {"turning": int(keys.partial_rotary_factor * head_dim // 2)}
