"""The decoder layer, for every architecture and any number of tokens."""

import onnx_ir as ir

from sparkport.export.attention import Attention
from sparkport.export.mlp import mlp
from sparkport.export.ops import Ops


def decoder_layer(g: Ops, attention: Attention, layer: int, x: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
    """The layer's output, and what the host stores of its state."""
    g.scope, hidden = f"layer{layer}.", g.spec.hidden
    attended, state = attention(layer, g.norm("attn_norm", x, hidden))
    x = g.add_to_stream("attn_residual", x, attended)
    x = g.add_to_stream("hidden", x, mlp(g, layer, g.norm("mlp_norm", x, hidden)))
    return x, state
