"""The float graph of a slice: its layers, then perhaps the head."""

from math import gcd

import onnx_ir as ir

from export.builder import Builder
from export.layer import Form, Layers
from runtime.signature import Signature
from runtime.spec import Spec

# In one piece, the head of a large vocabulary spills out of the NPU's on-chip memory.
_PIECE_ROWS = 16384


def head_pieces(spec: Spec) -> dict[str, slice]:
    """The head's weights by name, and the part of the vocabulary that each scores."""
    starts = range(0, spec.vocab, _PIECE_ROWS)
    return {f"head.{i}.weight": slice(start, min(start + _PIECE_ROWS, spec.vocab)) for i, start in enumerate(starts)}


def slice_graph(signature: Signature, form: Form) -> ir.Graph:
    """Its weights are inputs still; `bind` gives them their values."""
    g = Builder(signature.inputs(), ir.DataType.FLOAT16 if form.half else ir.DataType.FLOAT)
    layers = Layers(g, signature, form)
    x, entries = g.inputs["x"], []
    for index, layer in enumerate(signature.layers):
        x, *new = layers.emit(x, layer, g.inputs[f"k_cache_{index}"], g.inputs[f"v_cache_{index}"])
        entries += new
    if signature.head:
        g.scope = ""
        x = _head(g, layers.norm("final_norm", x), signature.geometry.spec, signature.tokens)
    return g.finish(signature.outputs(), [x, *entries])


def _head(g: Builder, h: ir.Value, spec: Spec, tokens: int) -> ir.Value:
    h = g.reshape(h, tokens, -1)
    pieces = [g.op("MatMul", f"logits/piece{i}", h, g.weight(name)) for i, name in enumerate(head_pieces(spec))]
    if len(pieces) == 1:
        return pieces[0]
    # The NPU pads one long row to a whole tile of them, and spills that; folded into short rows, the logits fit.
    folded = [g.reshape(piece, tokens, -1, gcd(spec.vocab, 128)) for piece in pieces]
    return g.op("Reshape", "logits", g.move("Concat", *folded, axis=1), g.constant([tokens, spec.vocab]))
