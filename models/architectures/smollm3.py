"""SmolLM3: Llama in which some layers do not rotate, and may have a window."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from sparkport.models.architectures.base import LayerType
from sparkport.models.architectures.llama import Llama
from sparkport.models.architectures.rope_keys import Theta
from sparkport.runtime.bundle.spec import Kind, Width


class SmolLM3(Llama):
    model_type: ClassVar[str] = "smollm3"

    num_key_value_heads: Width | None = 4
    tie_word_embeddings: bool = True
    rope_theta: Theta = 2e6
    no_rope_layers: list[Literal[0, 1]] | None = None
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    sliding_window: int | None = None
    layer_types: list[LayerType] | None = None

    def spec_fields(self) -> dict[str, Any]:
        fields = super().spec_fields()
        still = self.sizes(fields, rotary=False)
        return fields | {"resized": {layer: still for layer, rotary in enumerate(self._rotary()) if not rotary}}

    def window(self) -> int | None:
        return self.sliding_window

    def layer_kinds(self) -> list[Kind]:
        if self.layer_types is not None:
            return self.kinds(self.layer_types)
        sliding = self.use_sliding_window and self.sliding_window is not None
        return ["sw" if sliding and not rotary else "full" for rotary in self._rotary()]

    def _rotary(self) -> list[bool]:
        """Return whether each layer rotates. Despite its name, `no_rope_layers` has a 1 for each that does."""
        layers = range(self.num_hidden_layers)
        if self.no_rope_layers is None:
            return [(layer + 1) % self.no_rope_layer_interval != 0 for layer in layers]
        if len(self.no_rope_layers) < len(layers):
            raise ValueError(f"no_rope_layers lists {len(self.no_rope_layers)} of {len(layers)} layers")
        return [bool(self.no_rope_layers[layer]) for layer in layers]
