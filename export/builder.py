"""A thin layer over onnx-ir in which every tensor belongs to a stage.

A stage's result is named after it (`layer3.q_rope`). Steps on the way to it, and rearranged copies of it, are
`stage/part` and share its encoding; the pieces of a result are `stage/#0`, `stage/#1` and so on.
 Weights start as graph inputs without a value, to be bound or fed later.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from sparkport.export.description import DescribedGraph, Description, Stage, Weight, WeightRole
from sparkport.runtime.bundle.signature import Port

T = TypeVar("T")

OPSET = 23
MOVING_OPS = frozenset({"Reshape", "Transpose", "Split", "Slice", "Concat", "TopK"})


def stage_of(value: ir.Value) -> str:
    return value.metadata_props.get("stage") or str(value.name).partition("/")[0]


def empty_graph(name: str) -> DescribedGraph:
    return DescribedGraph([], [], nodes=[], opset_imports={"": OPSET}, name=name)


def as_model(graph: ir.Graph) -> ir.Model:
    return ir.Model(graph, ir_version=11, producer_name="sparkport")


def serialised(graph: ir.Graph) -> bytes:
    return bytes(ir.to_proto(as_model(graph)).SerializeToString(deterministic=True))


def stored_tensor(name: str, tensors: Mapping[str, ir.TensorProtocol]) -> ir.TensorProtocol:
    """Return a weight or a part of one: `weight#2` is one head's, and `weight#1of2` the second of two bands of rows."""
    whole, _, part = name.partition("#")
    tensor = tensors[whole]
    if not part:
        return tensor
    assert isinstance(tensor, ir.ExternalTensor)
    (rows, *shape), (index, _, bands) = tensor.shape.numpy(), part.partition("of")
    count = int(bands or rows)
    size = tensor.nbytes // count
    place = tensor.location, (tensor.offset or 0) + int(index) * size, size, tensor.dtype
    return ir.ExternalTensor(*place, shape=ir.Shape([rows // count, *shape]), name=name, base_dir=tensor.base_dir)


def bind(graph: ir.Graph, tensors: Mapping[str, ir.TensorProtocol]) -> None:
    """Turn the inputs that `tensors` names into initializers."""
    for value in [value for value in graph.inputs if str(value.name).partition("#")[0] in tensors]:
        graph.inputs.remove(value)
        tensor = value.const_value = stored_tensor(str(value.name), tensors)
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        graph.register_initializer(value)


class Builder:
    def __init__(self, ports: Mapping[str, Port], dtype: ir.DataType) -> None:
        self.graph, self.dtype, self.scope = empty_graph("slice"), dtype, ""
        self.inputs = {name: self._expose(ir.val(name), name, port) for name, port in ports.items()}
        self.graph.inputs.extend(self.inputs.values())
        self.stages = self.graph.stages = Description()
        self._weights: dict[ir.Value, Weight] = {}
        self._heads: dict[ir.Value, int | None] = {}
        self._named: dict[str, ir.Value] = {}
        self._piece: int | None = None

    def op(self, kind: str, name: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        """Add an op that computes the stage `name` of the current scope, or a part of that stage."""
        if self._piece is not None:
            name += f"#{self._piece}" if "/" in name else f"/#{self._piece}"
        [value] = self._node(kind, [self.scope + name], inputs, attributes)
        stage = self.describe(value, tensor=value, heads=self._heads[value])
        read = [stage_of(x) for x in inputs if x not in self._weights and x.const_value is None]
        stage.reads = [name for name in dict.fromkeys(stage.reads + read) if name != stage.name]
        stage.weights += [
            self._weights[x] for x in inputs if x in self._weights and self._weights[x] not in stage.weights
        ]
        if kind in ("Softmax", "Sigmoid"):
            stage.range = "unit"
        return value

    def each(self, function: Callable[..., T], *pieces: Sequence[Any]) -> list[T]:
        """Map over a tensor that is kept in pieces: along its heads if it has them, else along its width."""
        results = []
        for number, arguments in enumerate(zip(*pieces, strict=True)):
            self._piece = number if len(pieces[0]) > 1 else None
            results.append(function(*arguments))
        self._piece = None
        return results

    def move(self, kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        """Add an op whose result stays in the stage of its first input."""
        return self._node(kind, [f"{stage_of(inputs[0])}/{len(self.graph)}"], inputs, attributes)[0]

    def describe(self, value: ir.Value, **facts: Any) -> Stage:
        """Record what the ops cannot show of the value's stage."""
        name = stage_of(value)
        self.stages[name] = replace(self.stages.get(name) or Stage(name, value), **facts)
        return self.stages[name]

    def with_heads(self, value: ir.Value, heads: int | None) -> ir.Value:
        """Say how a value is laid out. What is computed from it inherits that."""
        self._heads[value] = heads
        return value

    def weight(self, name: str, *shape: int, role: WeightRole = "vector") -> ir.Value:
        """Add a weight as an input. A piece of the heads gets its own matrix, or its own row of a per-head vector."""
        if role == "matrix" and self._piece is not None:
            name = name.replace(".weight", f".{self._piece}.weight")
        weight = Weight(self.scope + name, shape, role)
        return self._input(weight, f"#{self._piece}" if len(shape) == 3 and self._piece is not None else "")

    def bands(self, name: str, rows: int, columns: int, count: int) -> list[ir.Value]:
        """Add a matrix that is rounded and stored whole, and return it in `count` bands of rows."""
        weight = Weight(self.scope + name, (rows, columns), "matrix")
        return [self._input(weight, f"#{index}of{count}") for index in range(count)]

    def _input(self, weight: Weight, part: str) -> ir.Value:
        name = weight.name + part
        if name not in self._named:
            value = self._named[name] = ir.val(name, self.dtype)
            self.graph.inputs.append(value)
            self._weights[value] = weight
        return self._named[name]

    def constant(self, values: ArrayLike, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        name = f"constant{len(self.graph.initializers)}"
        value = ir.val(name, const_value=ir.tensor(np.array(values, dtype.numpy()), name=name))
        self.graph.register_initializer(value)
        return value

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self.move("Reshape", x, self.constant(shape))

    def cut(self, x: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        return self.move("Slice", x, self.constant([start]), self.constant([stop]), self.constant([axis]))

    def split(self, x: ir.Value, *sizes: int, axis: int = -1) -> Sequence[ir.Value]:
        if len(sizes) == 1:
            return [x]
        names = [f"{stage_of(x)}/{len(self.graph)}_{i}" for i in range(len(sizes))]
        return self._node("Split", names, [x, self.constant(sizes)], {"axis": axis})

    def top(self, x: ir.Value, count: int) -> tuple[ir.Value, ir.Value]:
        """Return the `count` largest values of the last axis, and their indices."""
        names = [f"{stage_of(x)}/largest", f"{stage_of(x)}/places"]
        values, places = self._node("TopK", names, [x, self.constant([count])], {"axis": -1})
        places.dtype = ir.DataType.INT64
        return values, places

    def zeros(self, stage: str, *shape: int) -> ir.Value:
        """Add a constant of zeros in the encoding of a stage."""
        value = self.constant(np.zeros(shape).tolist(), self.dtype)
        value.metadata_props["stage"] = self.scope + stage
        return value

    def join(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.move("Concat", *parts, axis=axis)

    def finish(self, ports: Mapping[str, Port], values: Sequence[ir.Value]) -> DescribedGraph:
        for (name, port), value in zip(ports.items(), values, strict=True):
            self.graph.outputs.append(self._expose(value, name, port))
        return self.graph

    def _expose(self, value: ir.Value, name: str, port: Port) -> ir.Value:
        value.name, value.dtype, value.shape = name, self.dtype, ir.Shape(port.shape)
        value.metadata_props["stage"] = port.stage
        return value

    def _node(
        self, kind: str, names: Sequence[str], inputs: Sequence[ir.Value], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        node = ir.node(kind, inputs, attributes, outputs=[ir.val(name, self.dtype) for name in names], name=names[0])
        self.graph.append(node)
        self._heads |= dict.fromkeys(node.outputs, self._heads.get(inputs[0]))
        return node.outputs
