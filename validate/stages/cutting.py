"""Cut a slice's graph into layers, and a layer into stages. Order and dependencies come from the graph itself."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import get_args

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from export.builder import as_model, stage_of
from runtime.bundle import Bundle
from runtime.manifest import GraphEntry, Role, Slice
from runtime.signature import Signature

FED = "@fed"


@dataclass(frozen=True)
class LayerGraph:
    """One layer or the head, with the ports of a slice that holds nothing else."""

    graph: ir.Graph
    results: dict[str, str]
    """The tensor that holds each stage, in the order in which they are computed."""
    reads: dict[str, list[str]]

    def cut(self, stages: Collection[str], fed: Collection[str] = (), ports: Collection[str] = ()) -> ir.Graph:
        """A graph of just `stages`, the outputs `ports` and what they need. A stage in `fed` is read from an input."""
        graph = self.graph.clone()
        values = ir.convenience.create_value_mapping(graph)
        for stage in fed:
            value = values[self.results[stage]]
            graph.inputs.append(ir.val(stage + FED, value.dtype, value.shape))
            for node, index in list(value.uses()):
                node.replace_input_with(index, graph.inputs[-1])
        graph.outputs[:] = [values[name] for name in dict.fromkeys([*(self.results[s] for s in stages), *ports])]
        RemoveUnusedNodesPass()(as_model(graph))
        graph.inputs[:] = [value for value in graph.inputs if value.uses()]
        return graph


class LayerGraphs:
    """A bundle's layers. The head counts as the layer after the model's last."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.graph = lru_cache(len(get_args(Role)))(self._graph)
        self._loaded = lru_cache(len(get_args(Role)))(self._load)
        self.lone_slice = cache(self._lone_slice)

    def _lone_slice(self, layer: int) -> Slice:
        """The layer's slice as it would be with nothing else in it."""
        part, graphs = self.bundle.manifest.slices[self._number(layer)], {}
        layers = range(layer, layer + 1) if layer in part.layer_range else range(part.layers[1], part.layers[1])
        for role, entry in part.graphs.items():
            signature = Signature(self.bundle.geometry, layers, not layers, self.bundle.settings.widths[role])
            graphs[role] = GraphEntry(file=entry.file, inputs=signature.inputs(), outputs=signature.outputs())
        return part.replace(layers=(layers.start, layers.stop), head=not layers, graphs=graphs)

    def _graph(self, layer: int, role: Role) -> LayerGraph:
        number = self._number(layer)
        whole = self.bundle.manifest.slices[number].graphs[role]
        return _between(self._loaded(number, role), whole, self.lone_slice(layer).graphs[role])

    def _load(self, number: int, role: Role) -> ir.Graph:
        """With the type and shape of each stage, since any may become a port."""
        path = self.bundle.graph(self.bundle.manifest.slices[number], role).path
        model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
        known = [info for info in model.graph.value_info if "@" not in info.name]
        model.graph.ClearField("value_info")
        model.graph.value_info.extend(known)
        graph = ir.from_proto(model).graph
        ir.external_data.set_base_dir(graph, self.bundle.folder)
        return graph

    def _number(self, layer: int) -> int:
        slices = self.bundle.manifest.slices
        return next((i for i, part in enumerate(slices) if layer in part.layer_range), len(slices) - 1)


def _between(graph: ir.Graph, whole: GraphEntry, lone: GraphEntry) -> LayerGraph:
    """The part of a slice's graph that lies between the ports of `lone`."""
    values = ir.convenience.create_value_mapping(graph)
    ends = []
    for ports, outer in ((lone.inputs, whole.inputs), (lone.outputs, whole.outputs)):
        names = {port.stage: name for name, port in outer.items()}
        ends.append([values[names.get(port.stage, port.stage)] for port in ports.values()])
    graph = ir.convenience.extract(graph, *ends)
    for value, (name, port) in zip([*graph.inputs, *graph.outputs], (lone.inputs | lone.outputs).items(), strict=True):
        value.name, value.metadata_props["stage"] = name, port.stage
    return _find_stages(graph)


def _find_stages(graph: ir.Graph) -> LayerGraph:
    results: dict[str, str] = {}
    reads: dict[str, list[str]] = {}
    sources: dict[ir.Value | None, list[str]] = {graph.inputs[0]: [stage_of(graph.inputs[0])]}
    for node in graph:
        read = list(dict.fromkeys(stage for value in node.inputs for stage in sources.get(value, ())))
        for value in node.outputs:
            sources[value], stage = read, stage_of(value)
            if read and stage not in results and _holds_stage(value, stage):
                sources[value], results[stage], reads[stage] = [stage], str(value.name), read
    return LayerGraph(graph, results, reads)


def _holds_stage(value: ir.Value, stage: str) -> bool:
    # Beside a QDQ graph's integer tensors lie float ones, marked by an @. Masked scores have no meaning outside a
    # graph, and count as a part of the probabilities.
    if "@" in str(value.name) or stage.endswith(".masked_scores"):
        return False
    return value.name == stage or value.is_graph_output() or stage.endswith("_cache")
