"""A bundle's graphs with their rounded weights but float activations, which show what the real ones would clip."""

import onnx
from onnxruntime import InferenceSession

from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.manifest import GraphKey, Slice


def unrounded_session(bundle: Bundle, part: Slice, key: GraphKey) -> InferenceSession:
    """Open a slice's graph with float activations, and with every stage as an output."""
    path = bundle.graph(part, key).path
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    activations = {port.name for port in graph.input}
    for node in graph.node:
        if node.op_type == "QuantizeLinear" or (node.op_type == "DequantizeLinear" and node.input[0] in activations):
            activations.add(node.output[0])
            node.op_type = "Identity"
            del node.input[1:]
    del graph.value_info[:]
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    stages = (activations & part.encodings.keys()) - {port.name for port in (*graph.input, *graph.output)}
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorted(stages)))
    return cpu_session(model.SerializeToString(), path.parent)


def run_batch(session: InferenceSession, batch: list[Tensors]) -> list[Tensors]:
    return [run_session(session, feeds) for feeds in batch]


def largest_held(part: Slice, stage: str) -> float:
    """Return the largest value that a stage can hold.

    Asymmetric ranges are of masks and probabilities, and never clip.
    """
    encoding = part.encodings.get(stage)
    return encoding.range[1] if encoding and encoding.zero_point == 1 << 15 else float("inf")
