"""The decoder layer, for every architecture and any number of tokens."""

import onnx_ir as ir

from sparkport.export.experts import experts
from sparkport.export.mixers.attention import Attention
from sparkport.export.mixers.gated_delta import GatedDelta
from sparkport.export.mixers.short_conv import short_conv
from sparkport.export.mlp import mlp
from sparkport.export.ops import Ops


def decoder_layer(g: Ops, attention: Attention, layer: int, x: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
    """Add a layer to the graph. Return its output, and the state that the host stores."""
    g.scope, spec = f"layer{layer}.", g.spec
    h = g.norm("attn_norm", x, spec.hidden)
    match spec.kinds[layer]:
        case "delta":
            attended, state = GatedDelta(g, layer)(h)
        case "conv":
            attended, state = short_conv(g, layer, h)
        case _:
            attended, state = attention(layer, h)
    x = g.add_to_stream("attn_residual", x, _post_norm(g, "attn_post_norm", attended))

    branch = _post_norm(g, "mlp_post_norm", _feed_forward(g, layer, x))
    x = g.add_to_stream("mlp_residual" if spec.side or spec.layer_scalar else "hidden", x, branch)

    if spec.side:
        x = g.add_to_stream("side_residual" if spec.layer_scalar else "hidden", x, _side(g, layer, x, spec.side))
    if spec.layer_scalar:
        x = g.within("stream", g.op("Mul", "hidden", x, g.weight("layer_scalar.weight", 1)))
    return x, state


def _feed_forward(g: Ops, layer: int, x: ir.Value) -> ir.Value:
    """Add an MLP, experts, or in Gemma both side by side."""
    hidden, routed = g.spec.hidden, g.spec.sizes(layer).experts
    h = g.norm("mlp_norm", x, hidden)
    if routed is None:
        return mlp(g, layer, h)
    if not routed.own_norms:
        return experts(g, routed, h, h)
    dense = g.norm("dense_post_norm", mlp(g, layer, h), hidden)
    sparse = experts(g, routed, g.norm("router_norm", x, hidden), g.norm("experts_norm", x, hidden))
    return g.op("Add", "mlp_merged", dense, g.norm("experts_post_norm", sparse, hidden))


def _side(g: Ops, layer: int, x: ir.Value, width: int) -> ir.Value:
    """Add the branch that gates the token's side input by the residual stream."""
    [side], hidden = g.ports("side", layer=layer), g.spec.hidden
    g.describe(side)
    gate = g.activate("side_act", g.project("side_gate", x, hidden, width), g.spec.activation)
    product = g.op("Mul", "side_product", gate, side)
    for value in (gate, product):
        g.describe(value, heavy_tailed=True)
    return g.norm("side_norm", g.project("side_up", product, width, hidden), hidden)


def _post_norm(g: Ops, stage: str, branch: ir.Value) -> ir.Value:
    return g.norm(stage, branch, g.spec.hidden) if g.spec.post_norms else branch
