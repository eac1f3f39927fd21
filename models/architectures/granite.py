"""Granite: Llama with four constants. Granite MoE has experts in place of the MLP."""

from typing import Any, ClassVar

from pydantic import PositiveFloat

from sparkport.models.architectures.llama import Llama
from sparkport.models.architectures.places import MODULES, expert_modules
from sparkport.runtime.bundle.spec import Width


class Granite(Llama):
    model_type: ClassVar[str] = "granite"

    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    def spec_fields(self) -> dict[str, Any]:
        return super().spec_fields() | {
            "embedding_scale": self.embedding_multiplier,
            "score_scale": self.attention_multiplier,
            "branch_scale": self.residual_multiplier,
            "logit_scale": 1 / self.logits_scaling,
        }


class GraniteMoe(Granite):
    model_type: ClassVar[str] = "granitemoe"
    modules: ClassVar[dict[str, str]] = MODULES | expert_modules("block_sparse_moe.router", "block_sparse_moe.experts")
    renamed: ClassVar[dict[str, str]] = {
        "router.weight": "router.layer.weight",
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
    }
    stacked: ClassVar[str] = "block_sparse_moe.switch_mlp"

    num_local_experts: Width = 8
    num_experts_per_tok: Width = 2

    def spec_fields(self) -> dict[str, Any]:
        experts = {"count": self.num_local_experts, "chosen": self.num_experts_per_tok, "width": self.intermediate_size}
        return super().spec_fields() | {"mlp": 0, "experts": experts}
