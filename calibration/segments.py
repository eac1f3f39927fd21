"""Run parts of a float graph, with weights that are fed and so can change between runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

import numpy as np
import onnx_ir as ir

from sparkport.calibration.products import is_large, multiplier
from sparkport.export.builder import serialised, stage_of
from sparkport.export.description import DescribedGraph
from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.bundle.encoding import Array, Tensors


class Segment:
    """Some consecutive nodes of a graph. It returns what later nodes need, and whatever `tapped` picks.

    With `approximate`, products with large weights run outside onnxruntime, in bfloat16 where that is faster. Each such
    weight is then read only on the first run.
    """

    def __init__(
        self,
        graph: DescribedGraph,
        nodes: Sequence[ir.Node],
        tapped: Callable[[ir.Value], bool] = lambda _: False,
        *,
        approximate: bool = False,
    ) -> None:
        self.live = _names(_live(nodes))
        self.taps = [value for node in nodes for value in node.outputs if tapped(value)]
        large = {name for name, weight in graph.stages.weights.items() if approximate and is_large(weight.shape)}
        self._steps: list[_Product | _Session] = []
        for outside, run in groupby(nodes, lambda node: node.op_type == "MatMul" and _names(node.inputs)[1] in large):
            part = list(run)
            self._steps += map(_Product, part) if outside else [_Session(graph, part, self.taps)]

    def run(self, find: Callable[[str], Array]) -> Tensors:
        made, fed = Tensors(), cache(find)

        def read(name: str) -> Array:
            return made[name] if name in made else fed(name)

        for step in self._steps:
            made.update(step.run(read))
        return {name: made[name] for name in self.live + _names(self.taps)}


class _Session:
    def __init__(self, graph: ir.Graph, nodes: Sequence[ir.Node], taps: Sequence[ir.Value]) -> None:
        inside, inputs = set(nodes), _inputs(nodes)
        outputs = dict.fromkeys(_live(nodes) + [value for value in taps if value.producer() in inside])
        self._inputs = _names(inputs)
        self._session = cpu_session(serialised(ir.convenience.extract(graph, inputs, list(outputs))))

    def run(self, find: Callable[[str], Array]) -> Tensors:
        return run_session(self._session, {name: find(name) for name in self._inputs})


class _Product:
    def __init__(self, node: ir.Node) -> None:
        self._rows, self._matrix, self._result = _names([*node.inputs, *node.outputs])
        self._multiply: Callable[[Array], Array] | None = None

    def run(self, find: Callable[[str], Array]) -> Tensors:
        self._multiply = self._multiply or multiplier(find(self._matrix))
        with np.errstate(all="ignore"):  # an overflow is reported with its stage, once the ranges are known
            return {self._result: self._multiply(find(self._rows))}


def whole(
    graph: DescribedGraph, tapped: Callable[[ir.Value], bool] = lambda _: False, approximate: bool = False
) -> Segment:
    """Return all of a graph as one segment."""
    return Segment(graph, list(graph), tapped, approximate=approximate)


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


def _live(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    inside, made = set(nodes), (value for node in nodes for value in node.outputs)
    return [value for value in made if value.is_graph_output() or not inside.issuperset(value.consumers())]


def _inputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    inside, read = set(nodes), dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
    return [value for value in read if value.producer() not in inside and value.const_value is None]


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    return [str(value.name) for value in values if value is not None]
