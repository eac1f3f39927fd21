"""The MLP half of a layer."""

from math import gcd

import onnx_ir as ir

from sparkport.export.ops import Ops

# 8 bits hold a Hadamard matrix exactly.
_MIXED_CHANNELS = 256
_FEW_TOKENS = 8
_MOST_BLOCKS = 64
_BANDED_WIDTH, _BAND_MULTIPLE = 4096, 256


def mlp(g: Ops, layer: int, h: ir.Value) -> ir.Value:
    hidden, width = g.spec.hidden, g.spec.sizes(layer).mlp
    gate, up = g.project("gate_proj", h, hidden, width), g.within("product", g.project("up_proj", h, hidden, width))
    active = g.activate("mlp_act", gate, g.spec.activation)
    product = g.within("product", g.op("Mul", "mlp_product", active, up))
    for value in (active, product):
        g.describe(value, heavy_tailed=True)
    if g.form.mix_product:
        product = g.copy(_mix(g, product, width), product, applies="rotation", heavy_tailed=True)
    count = g.form.bands
    if count == 1 or not g.form.tuned or width < _BANDED_WIDTH or width % _BAND_MULTIPLE:
        return g.project("down_proj", product, width, hidden)
    parts, bands = g.split(product, *[width // count] * count), g.bands("down_proj.weight", width, hidden, count)
    return g.total("down_proj", [g.op("MatMul", f"down_proj/band{i}", parts[i], bands[i]) for i in range(count)])


def _mix(g: Ops, product: ir.Value, width: int) -> ir.Value:
    """Rotate the product in blocks: as rows of one MatMul for a few tokens, and as a MatMul each for many."""
    block = gcd(width, _MIXED_CHANNELS)
    matrix = g.weight("mlp_mix.matrix", block, block, role="mix")
    if g.tokens <= _FEW_TOKENS or width > _MOST_BLOCKS * block:
        rows = g.op("MatMul", "mlp_mixed/rows", g.reshape(product, 1, -1, block), matrix)
        return g.op("Reshape", "mlp_mixed", rows, g.constant([1, g.tokens, width]))
    blocks = g.split(product, *[block] * (width // block))
    mixed = [g.op("MatMul", f"mlp_mixed/block{i}", x, matrix) for i, x in enumerate(blocks)]
    return g.op("Concat", "mlp_mixed", *mixed, axis=-1)
