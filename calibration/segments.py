"""Run parts of a float graph, with weights that are fed and so can change between runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from sparkport.export.builder import serialised, stage_of
from sparkport.export.description import DescribedGraph
from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.bundle.encoding import Array, Tensors


class Segment:
    """Some consecutive nodes of a graph. It returns what later nodes need, and whatever `tapped` picks."""

    def __init__(
        self, graph: ir.Graph, nodes: Sequence[ir.Node], tapped: Callable[[ir.Value], bool] = lambda _: False
    ) -> None:
        inside = set(nodes)
        made = [value for node in nodes for value in node.outputs]
        read = dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
        inputs = [value for value in read if value.producer() not in inside and value.const_value is None]
        live = [v for v in made if v.is_graph_output() or not inside.issuperset(v.consumers())]
        self.inputs, self.live, self.taps = _names(inputs), _names(live), [value for value in made if tapped(value)]
        part = ir.convenience.extract(graph, inputs, list(dict.fromkeys(live + self.taps)))
        self._session = cpu_session(serialised(part))

    def run(self, find: Callable[[str], Array]) -> Tensors:
        return run_session(self._session, {name: find(name) for name in self.inputs})


@dataclass(frozen=True)
class Group:
    """The matrices that read one tensor; where their product is added to the residual stream, its two ends."""

    position: int
    input: str
    weights: tuple[str, ...]
    residual: tuple[str, str] | None


def matrix_groups(graph: DescribedGraph) -> list[Group]:
    stages, groups = graph.stages, dict[ir.Value | None, Group]()
    matrices = {name for name, weight in stages.weights.items() if weight.role == "matrix"}
    for position, node in enumerate(graph):
        if names := tuple(name for name in _names(node.inputs) if name in matrices):
            made = stages[stage_of(node.outputs[0])]
            ends = made.added_to if len(made.weights) == 1 else None
            residual = (str(stages[ends[0]].tensor.name), str(stages[ends[1]].tensor.name)) if ends else None
            group = groups.get(node.inputs[0]) or Group(position, _names(node.inputs)[0], (), residual)
            groups[node.inputs[0]] = replace(group, weights=group.weights + names)
    return list(groups.values())


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    return [str(value.name) for value in values if value is not None]
