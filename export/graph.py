"""The float graph of a slice: its layers, then perhaps the head."""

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
        h = g.reshape(layers.norm("final_norm", x), signature.tokens, -1)
        names = head_pieces(signature.geometry.spec)
        pieces = [g.op("MatMul", f"logits/{i}", h, g.weight(name)) for i, name in enumerate(names)]
        x = g.op("Concat", "logits", *pieces, axis=1) if len(pieces) > 1 else pieces[0]
    return g.finish(signature.outputs(), [x, *entries])
