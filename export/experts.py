"""A mixture of experts: routed inside the graph, and computed as a few wide MLPs that hold every expert."""

from functools import partial

import onnx_ir as ir

from sparkport.export.builder import stage_of
from sparkport.export.ops import Ops
from sparkport.runtime.bundle.spec import Experts

# One MLP of all experts, or one for each, costs prefill about twice the cycles.
_GROUP = 8


def expert_groups(routed: Experts) -> list[range]:
    return [range(at, min(at + _GROUP, routed.count)) for at in range(0, routed.count, _GROUP)]


def experts(g: Ops, routed: Experts, router_input: ir.Value, h: ir.Value) -> ir.Value:
    counts = [len(group) for group in expert_groups(routed)]
    shares = g.split(_routing(g, routed, router_input), *counts)
    return g.total("experts_out", g.each(partial(_wide_mlp, g, routed.width, h), counts, shares))


def _routing(g: Ops, routed: Experts, h: ir.Value) -> ir.Value:
    """Return each chosen expert's weight, and 0 for the others.

    The places come from TopK itself: comparing with its last value picks too many or too few on the NPU.
    """
    logits = g.project("router", h, g.spec.hidden, routed.count)
    stage = "routing_shares" if routed.own_norms else "routing"
    if routed.renormalised:
        largest, places = g.top(logits, routed.chosen)
        weights = g.op("Softmax", f"{stage}/chosen", largest, axis=-1)
    else:
        weights, places = g.top(g.op("Softmax", f"{stage}/all", logits, axis=-1), routed.chosen)
    routing = g.op("ScatterElements", stage, g.zeros(stage, 1, g.tokens, routed.count), places, weights, axis=2)
    if routed.own_norms:
        routing = g.op("Mul", "routing", routing, g.weight("expert_scale.weight", routed.count))
    for value in {routing, g.stages[g.scope + stage].tensor}:
        g.describe(value, chooses=routed.chosen, chosen_by=stage_of(logits))
    return routing


def _wide_mlp(g: Ops, width: int, h: ir.Value, count: int, shares: ir.Value) -> ir.Value:
    hidden, wide = g.spec.hidden, count * width
    active = g.activate("expert_act", g.project("expert_gate", h, hidden, wide), g.spec.activation)
    up = g.within("experts", g.project("expert_up", h, hidden, wide))
    product = g.within("experts", g.op("Mul", "expert_product", active, up))
    by_expert = g.reshape(product, 1, g.tokens, count, width), g.reshape(shares, 1, g.tokens, count, 1)
    weighted = g.op(
        "Reshape", "expert_weighted", g.op("Mul", "expert_weighted/each", *by_expert), g.constant([1, g.tokens, wide])
    )
    for value in (active, product, weighted):
        g.describe(value, heavy_tailed=True)
    down = g.weight("experts_out.weight", wide, hidden, role="matrix")
    return g.op("MatMul", "experts_out/part", g.within("experts", weighted), down)
