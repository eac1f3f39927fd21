"""Mistral: Llama with an optional window on every layer."""

from typing import ClassVar

from sparkport.models.architectures.llama import Llama
from sparkport.runtime.bundle.spec import MAX_CONTEXT, Width


class Mistral(Llama):
    model_type: ClassVar[str] = "mistral"

    num_key_value_heads: Width | None = 8
    sliding_window: int | None = 4096

    def window(self) -> int | None:
        return None if self.sliding_window is None or self.sliding_window >= MAX_CONTEXT else self.sliding_window
