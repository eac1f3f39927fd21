"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and optionally a window in the upper layers."""

from typing import Any, ClassVar, Literal

from sparkport.models.architectures.base import LayerType
from sparkport.models.architectures.llama import Llama
from sparkport.runtime.bundle.spec import Kind, Width


class Qwen2(Llama):
    model_type: ClassVar[str] = "qwen2"

    num_key_value_heads: Width | None = 32
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[LayerType] | None = None
    use_mrope: Literal[False] = False

    def spec_fields(self) -> dict[str, Any]:
        return super().spec_fields() | {"qkv_bias": True}

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def layer_kinds(self) -> list[Kind]:
        if self.layer_types is not None:
            return self.kinds(self.layer_types)
        return ["full" if i < self.max_window_layers else kind for i, kind in enumerate(super().layer_kinds())]
