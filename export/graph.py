"""The float graph of a slice: its layers, then perhaps the head."""

from math import gcd

import onnx_ir as ir

from sparkport.export.description import DescribedGraph, Description
from sparkport.export.layer import decoder_layer
from sparkport.export.mixers.attention import Attention
from sparkport.export.ops import Form, Ops
from sparkport.runtime.bundle.signature import Geometry, Signature
from sparkport.runtime.bundle.spec import Spec

# In one piece, the head of a large vocabulary spills out of the NPU's on-chip memory.
_PIECE_ROWS = 16384


def head_pieces(spec: Spec) -> dict[str, slice]:
    """Return the names of the head's weights, each with the part of the vocabulary that it scores."""
    starts = range(0, spec.vocab, _PIECE_ROWS)
    return {f"head.{i}.weight": slice(start, min(start + _PIECE_ROWS, spec.vocab)) for i, start in enumerate(starts)}


def slice_graph(signature: Signature, form: Form) -> DescribedGraph:
    """Build a slice's graph. Its weights are inputs until `bind` gives them their values."""
    g = Ops(signature, form)
    x, attention, states = g.within("stream", g.inputs["x"]), Attention(g), []
    for layer in signature.layers:
        x, state = decoder_layer(g, attention, layer, x)
        states += state
    if signature.head:
        g.scope = ""
        x = _head(g, g.norm("final_norm", x, g.spec.hidden))
    return g.finish(signature.outputs, [x, *states])


def describe(spec: Spec, layer: int, form: Form) -> Description:
    """Return the stages of one layer. The head counts as the layer after the last."""
    layers = range(layer, min(layer + 1, spec.layers))
    return slice_graph(Signature(Geometry(spec, context=1), layers, head=not layers), form).stages


def _head(g: Ops, h: ir.Value) -> ir.Value:
    spec, tokens, h = g.spec, g.tokens, g.reshape(h, g.tokens, -1)
    pieces = [
        g.op("MatMul", f"logits/piece{i}", h, g.weight(name, spec.hidden, rows.stop - rows.start, role="matrix"))
        for i, (name, rows) in enumerate(head_pieces(spec).items())
    ]
    if len(pieces) == 1:
        return pieces[0]
    # The NPU pads one long row to a whole tile of them, and spills that; folded into short rows, the logits fit.
    folded = [g.reshape(piece, tokens, -1, gcd(spec.vocab, 128)) for piece in pieces]
    return g.op("Reshape", "logits", g.move("Concat", *folded, axis=1), g.constant([tokens, spec.vocab]))
