"""Qwen3: Qwen2 with a norm on each head of q and k in place of the biases."""

from typing import Any, ClassVar

from sparkport.models.architectures.qwen2 import Qwen2
from sparkport.runtime.bundle.spec import Width


class Qwen3(Qwen2):
    model_type: ClassVar[str] = "qwen3"

    head_dim: Width = 128

    def spec_fields(self) -> dict[str, Any]:
        return super().spec_fields() | {"qkv_bias": False, "qk_norm": True}
