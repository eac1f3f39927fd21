"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and optionally a window in the upper layers."""

from typing import Any, ClassVar, Literal

from sparkport.models.architectures.base import KINDS, LayerType
from sparkport.models.architectures.llama import Llama
from sparkport.runtime.bundle.spec import Width


class Qwen2(Llama):
    model_type: ClassVar[str] = "qwen2"

    num_key_value_heads: Width | None = 32
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[LayerType] | None = None
    use_mrope: Literal[False] = False

    def spec_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {**super().spec_fields(), "qkv_bias": True}
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is not None:
            fields["kinds"] = [KINDS[layer_type] for layer_type in self.layer_types]
        elif window is not None:
            fields["kinds"] = ["full" if i < self.max_window_layers else "sw" for i in range(self.num_hidden_layers)]
        if "sw" in fields["kinds"]:
            fields["window"] = window
            fields["rope"]["sw"] = fields["rope"]["full"]
        return fields
