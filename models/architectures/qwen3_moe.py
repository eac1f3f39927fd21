"""Qwen3-MoE: Qwen3's attention, with experts in place of the MLP in all layers or in some."""

from typing import Any, ClassVar

from pydantic import PositiveInt

from sparkport.models.architectures.mistral import Mistral
from sparkport.models.architectures.places import MODULES, expert_modules
from sparkport.runtime.bundle.spec import OptionalWidth, Width


class Qwen3Moe(Mistral):
    model_type: ClassVar[str] = "qwen3_moe"
    modules: ClassVar[dict[str, str]] = MODULES | expert_modules("mlp.gate", "mlp.experts")
    stacked: ClassVar[str] = "mlp.switch_mlp"

    num_key_value_heads: Width = 4
    use_sliding_window: bool = False
    num_experts: OptionalWidth = 128
    num_local_experts: OptionalWidth | None = None
    num_experts_per_tok: Width = 8
    moe_intermediate_size: Width = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def spec_fields(self) -> dict[str, Any]:
        fields = super().spec_fields() | {"qk_norm": True}
        count = self.num_experts if self.num_local_experts is None else self.num_local_experts
        if not count:
            return fields
        dense = [
            layer
            for layer in range(self.num_hidden_layers)
            if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        ]
        experts = {
            "count": count,
            "chosen": self.num_experts_per_tok,
            "width": self.moe_intermediate_size,
            "renormalised": self.norm_topk_prob,
        }
        return fields | {"mlp": 0, "experts": experts, "resized": dict.fromkeys(dense, self.sizes(fields))}

    def window(self) -> int | None:
        return super().window() if self.use_sliding_window else None
