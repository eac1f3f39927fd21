"""Run parts of a float graph, with weights that are fed and so can change between runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from export.builder import serialised
from runtime.backends.cpu.session import cpu_session, run_session
from runtime.encoding import Array, Tensors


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


def matrix_groups(graph: ir.Graph) -> list[Group]:
    nodes = list(graph)
    readers: dict[ir.Value, list[ir.Node]] = {}
    for node in nodes:
        if node.op_type == "MatMul" and _names(node.inputs)[1].endswith(".weight") and node.inputs[0] is not None:
            readers.setdefault(node.inputs[0], []).append(node)
    return [
        Group(nodes.index(group[0]), str(x.name), tuple(_names(node.inputs)[1] for node in group), _residual(group[0]))
        for x, group in readers.items()
    ]


def _residual(node: ir.Node) -> tuple[str, str] | None:
    if not str(node.name).endswith((".o_proj", ".down_proj")):
        return None
    [add] = node.outputs[0].consumers()
    return _names(add.inputs)[0], _names(add.outputs)[0]


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    return [str(value.name) for value in values if value is not None]
