"""A part of an ONNX graph. A bisection makes hundreds, for which the protobuf is far faster than onnx-ir."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from sparkport.runtime.bundle.graph import Graph

_ALIGNMENT = 64


@dataclass(frozen=True)
class Subgraph:
    model: onnx.ModelProto
    types: Mapping[str, onnx.TypeProto]
    """The type of every tensor, since any may become a port."""
    weights: Path

    @classmethod
    def load(cls, graph: Graph) -> Self:
        model = onnx.shape_inference.infer_shapes(onnx.load(graph.path, load_external_data=False))
        infos = [*model.graph.value_info, *model.graph.input, *model.graph.output]
        return cls(model, {info.name: info.type for info in infos}, graph.data[0])

    @property
    def inputs(self) -> dict[str, tuple[int, ...]]:
        return {port.name: self.shape(port.name) for port in self.model.graph.input}

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(dim.dim_value for dim in self.types[name].tensor_type.shape.dim)

    def between(self, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> "Subgraph":
        """Return the part that `outputs` need. Each mapping gives tensors their names as ports.

        The readers of a tensor in `inputs` get it from that port, even where it is computed too.
        """
        source, needed, nodes = self.model.graph, set(outputs), []
        for node in reversed(source.node):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(name for name in node.input if name not in inputs)
        read = {name for node in nodes for name in node.input}
        ports = {name: name for name in self.inputs} | dict(inputs)
        model = onnx.ModelProto(ir_version=self.model.ir_version, opset_import=self.model.opset_import)
        graph = model.graph
        graph.name = source.name
        graph.input.extend(
            onnx.helper.make_value_info(new, self.types[old]) for old, new in ports.items() if old in read
        )
        graph.output.extend(onnx.helper.make_value_info(new, self.types[old]) for old, new in outputs.items())
        graph.initializer.extend(tensor for tensor in source.initializer if tensor.name in read)
        graph.node.extend(reversed(nodes))
        renamed = {**outputs, **inputs}
        for node in graph.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [outputs.get(name, name) for name in node.output]
        types = {**self.types, **{port.name: port.type for port in [*graph.input, *graph.output]}}
        return Subgraph(model, types, self.weights)

    def save(self, path: Path) -> Graph:
        """Write the graph, with a data file of only the weights that it uses."""
        model, data = onnx.ModelProto(), path.with_suffix(".data")
        model.CopyFrom(self.model)
        external = [tensor for tensor in model.graph.initializer if uses_external_data(tensor)]
        if external:
            with self.weights.open("rb") as source, data.open("wb") as target:
                for tensor in external:
                    place = ExternalDataInfo(tensor)
                    source.seek(place.offset or 0)
                    target.write(bytes(-target.tell() % _ALIGNMENT))
                    moved = {"location": data.name, "offset": str(target.tell())}
                    target.write(source.read(place.length))
                    for entry in tensor.external_data:
                        entry.value = moved.get(entry.key, entry.value)
        path.write_bytes(model.SerializeToString())
        return Graph(path, (data,) if external else ())
