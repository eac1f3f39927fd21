"""The weights are a checkpoint's, and every graph holds them in the form that the manifest gives."""

from collections.abc import Iterator
from math import prod

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import GraphEntry, Slice
from sparkport.runtime.errors import DamagedBundle
from sparkport.validate.gate.record import Check, Findings, NotChecked
from sparkport.validate.gate.subjects import BundleSubject, ModelSubject

_BITS = {onnx.TensorProto.INT4: 4, onnx.TensorProto.INT8: 8}
_Form = tuple[int, int | None, int]


def check_real(subject: ModelSubject) -> Findings:
    problems = ["The weights are random."] * subject.record.source.random
    yield Check.of("real_weights", problems, "The weights come from a checkpoint, and are not random.")


def check_quantised(subject: BundleSubject) -> Findings:
    if subject.bundle.manifest.left_out:
        yield NotChecked("The weights of the graphs that were left out. Name the full bundle with --source.")
    else:
        yield check_quantised_weights(subject.bundle)


def check_quantised_weights(bundle: Bundle) -> Check:
    problems = [
        f"{entry.file}: {problem}"
        for part in bundle.manifest.slices
        for entry in part.graphs.values()
        for problem in _departures(part, _read_graph(bundle, entry))
    ]
    count = sum(len(part.quantised_weights) for part in bundle.manifest.slices)
    return Check.of(
        "quantised_weights",
        problems,
        f"The graphs hold the {count} quantised weights and the encodings that the manifest lists.",
    )


def _read_graph(bundle: Bundle, entry: GraphEntry) -> onnx.GraphProto:
    try:
        graph = onnx.load(bundle.path(entry.file), load_external_data=False).graph
    except DecodeError:
        raise DamagedBundle(f"{entry.file} is not an ONNX graph") from None
    for values, ports in ((graph.input, entry.inputs), (graph.output, entry.outputs)):
        shapes = {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in values}
        if shapes != {name: port.shape for name, port in ports.items()}:
            raise DamagedBundle(f"{entry.file} does not have the inputs and outputs that the manifest gives it")
    return graph


def _departures(part: Slice, graph: onnx.GraphProto) -> Iterator[str]:
    tensors, found = {tensor.name: tensor for tensor in graph.initializer}, dict[str, _Form]()
    readers = {node.input[0]: node for node in graph.node if node.op_type == "DequantizeLinear"}
    for read, node in readers.items():
        name, tensor = read.partition("#")[0], tensors.get(read)
        if tensor is not None and name.endswith(".weight") and tensor.data_type in _BITS:
            block = next((attribute.i for attribute in node.attribute if attribute.name == "block_size"), None)
            form = _BITS[tensor.data_type], block
            in_other_bands = found[name][2] if name in found and found[name][:2] == form else 0
            found[name] = *form, in_other_bands + prod(tensor.dims)
    listed = {name: (weight.bits, weight.block, weight.elements) for name, weight in part.quantised_weights.items()}
    for name in sorted(found.keys() | listed.keys()):
        if found.get(name) != listed.get(name):
            yield f"{name} is {_form(found.get(name))} in the graph, and {_form(listed.get(name))} in the manifest."
    for stage, encoding in part.encodings.items():
        for field, value in (("scale", np.float32(encoding.scale)), ("zero_point", encoding.zero_point)):
            if (tensor := tensors.get(f"{stage}.{field}")) and onnx.numpy_helper.to_array(tensor) != value:
                yield f"the {field} of {stage} differs from the manifest."


def _form(weight: _Form | None) -> str:
    if weight is None:
        return "not a quantised weight"
    bits, block, elements = weight
    return f"{elements} values of {bits} bits" + f" in blocks of {block}" * bool(block)
