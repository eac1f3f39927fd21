"""Dequantise a graph's matrices once instead of in every run, where that is five times the rest of a decode step.

The same ops do it, and the results are fed back as inputs, so no bit of any output changes.
"""

from collections.abc import Mapping
from math import prod
from pathlib import Path
from weakref import WeakValueDictionary

import onnx
from onnx import helper

from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.bundle.encoding import Array, Tensors


class FoldedWeights:
    """A store of dequantised matrices, each shared by the graphs that read it and freed with the last of them."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._kept: WeakValueDictionary[object, Array] = WeakValueDictionary()

    def take(self, model: onnx.ModelProto, folder: Path) -> Tensors:
        """Turn as many matrices of `model` into inputs as there is room for, and return their values."""
        graph, values = model.graph, {}
        stored = {tensor.name: tensor for tensor in graph.initializer}
        for name, nodes in _constant_chains(graph, stored).items():
            codes = stored.get(nodes[-1].input[0])
            # A part of a matrix has the matrix's name up to "#".
            if codes is None or not codes.name.partition("#")[0].endswith(".weight") or len(codes.dims) != 2:
                continue
            tensors = [stored[read] for node in nodes for read in node.input if read in stored]
            key = folder, *(part.SerializeToString() for part in (*tensors, *nodes[-1].attribute))
            port, matrix = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, codes.dims), self._kept.get(key)
            if matrix is None and sum(kept.nbytes for kept in self._kept.values()) + 4 * prod(codes.dims) <= self._room:
                alone = helper.make_graph(nodes, name, [], [port], tensors)
                part = helper.make_model(alone, ir_version=model.ir_version, opset_imports=model.opset_import)
                matrix = self._kept[key] = run_session(cpu_session(part.SerializeToString(), folder), {})[name]
            if matrix is not None:
                values[name] = matrix
                graph.input.append(port)
        _drop_makers(graph, values)
        return values


def _constant_chains(graph: onnx.GraphProto, stored: Mapping[str, object]) -> dict[str, list[onnx.NodeProto]]:
    """Return the nodes that compute each value that is dequantised from constants alone."""
    chains: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and all(read in stored or read in chains for read in node.input):
            chains[node.output[0]] = [*(earlier for read in node.input for earlier in chains.get(read, ())), node]
    return chains


def _drop_makers(graph: onnx.GraphProto, fed: Tensors) -> None:
    needed = {port.name for port in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.output[0] in fed or needed.isdisjoint(node.output):
            del graph.node[index]
        else:
            needed.update(node.input)
