"""Checks of what a bundle's files hold. Nothing is run."""

from collections.abc import Iterator
from math import prod

import numpy as np
import onnx
import onnx_ir as ir

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.errors import SparkportError
from sparkport.validate.gate.expected import Expected, digest, untouched_names
from sparkport.validate.gate.record import Check

_BITS = {onnx.TensorProto.INT4: 4, onnx.TensorProto.INT8: 8}


def check_files(bundle: Bundle) -> Check:
    problems = []
    for name in bundle.manifest.files:
        try:
            bundle.path(name)
        except SparkportError:
            problems.append(f"{name} does not have the hash in the manifest.")
    return Check.of("files", problems, f"All {len(bundle.manifest.files)} have their recorded hashes.")


def check_source_tensors(bundle: Bundle, expected: Expected) -> Check:
    names, found = untouched_names(bundle), {"embedding.weight": digest(bundle.embedding)}
    for part in bundle.manifest.slices if len(names) > 1 else ():
        for name, value in ir.load(bundle.graph(part, bundle.keys["decode"]).path).graph.initializers.items():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                found[name] = digest(np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset or 0))
    pairs = zip(names, expected.digests(), strict=True)
    problems = [f"{name} differs from the source's." for name, wanted in pairs if found.get(name) != wanted]
    weights = f" and {len(names) - 1} weights" * (len(names) > 1)
    return Check.of("source_tensors", problems, f"Bit-exact against the source: the embedding table{weights}.")


def check_quantised_weights(bundle: Bundle) -> Check:
    problems = [
        f"{entry.file}: {problem}"
        for part in bundle.manifest.slices
        for entry in part.graphs.values()
        for problem in _departures(part, onnx.load(bundle.path(entry.file), load_external_data=False).graph)
    ]
    count = sum(len(part.quantised_weights) for part in bundle.manifest.slices)
    return Check.of("quantised_weights", problems, f"The graphs have the manifest's {count}, and its encodings.")


def _departures(part: Slice, graph: onnx.GraphProto) -> Iterator[str]:
    tensors, found = {tensor.name: tensor for tensor in graph.initializer}, {}
    for node in graph.node:
        tensor = tensors.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if tensor is not None and tensor.name.endswith(".weight") and tensor.data_type in _BITS:
            block = next((attribute.i for attribute in node.attribute if attribute.name == "block_size"), None)
            found[tensor.name] = _BITS[tensor.data_type], block, prod(tensor.dims)
    listed = {name: (weight.bits, weight.block, weight.elements) for name, weight in part.quantised_weights.items()}
    for name in sorted(found.keys() | listed.keys()):
        if found.get(name) != listed.get(name):
            yield f"{name} is {_form(found.get(name))} in the graph, and {_form(listed.get(name))} in the manifest."
    for stage, encoding in part.encodings.items():
        for field, value in (("scale", np.float32(encoding.scale)), ("zero_point", encoding.zero_point)):
            if (tensor := tensors.get(f"{stage}.{field}")) and onnx.numpy_helper.to_array(tensor) != value:
                yield f"the {field} of {stage} is not the manifest's."


def _form(weight: tuple[int, int | None, int] | None) -> str:
    if weight is None:
        return "not a quantised weight"
    bits, block, elements = weight
    return f"{elements} values of {bits} bits" + f" in blocks of {block}" * bool(block)
