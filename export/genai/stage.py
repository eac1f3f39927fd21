"""A model of genai's pipeline, and a builder for the small graphs that do the host's work on the CPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array, Encoding
from sparkport.runtime.bundle.manifest import GraphKey

_OPSET, _ML_OPSET, _IR_VERSION = 23, 4, 10

Operand = ir.Value | Array | int | float | Sequence[int]
Body = Callable[..., Sequence[ir.Value]]


@dataclass(frozen=True)
class PipelineStage:
    """One graph in genai's pipeline. It runs in the steps of these `keys`; `forward` renames outputs for later ones."""

    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    keys: Sequence[GraphKey]
    on_npu: bool = False
    last_chunk_only: bool = False
    forward: Mapping[str, str] = field(default_factory=dict)

    @property
    def file(self) -> str:
        return f"{self.name}.onnx"


class HostGraph:
    """A builder in which `graph.Add(a, 1)` adds a node. Python's numbers become int64 and float32 constants."""

    def __init__(self, name: str, data: DataFile, outer: "HostGraph | None" = None) -> None:
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name=name)
        self._data = data
        self._root: HostGraph = outer._root if outer else self
        self._names = (f"v{number}" for number in count())  # a subgraph's names must differ from those around it

    def __getattr__(self, kind: str) -> Any:
        def node(
            *inputs: Operand, name: str | None = None, outputs: int = 1, domain: str = "", **attributes: Any
        ) -> Any:
            values = [ir.val(next(self._root._names)) for _ in range(outputs)]
            operands = [self._value(x) for x in inputs]
            self._graph.append(ir.node(kind, operands, attributes, domain=domain, outputs=values, name=name))
            self._root._graph.opset_imports.setdefault(domain, _ML_OPSET)
            return values[0] if outputs == 1 else values

        return node

    def branch(self, condition: ir.Value, then: Body, otherwise: Body) -> Any:
        """Run one of two bodies, each a function from its own graph to its results."""
        graphs = [self._subgraph(body, {}) for body in (then, otherwise)]
        return self.If(condition, then_branch=graphs[0], else_branch=graphs[1], outputs=len(graphs[0].outputs))

    def loop(self, most: Operand, body: Body, **carried: tuple[str, Operand]) -> Any:
        """Run `body` up to `most` times on the `carried` values, each given by its type and its first value.

        The body returns whether to go on, the next of each value, and any further results, which are stacked.
        """
        graph = self._subgraph(body, {name: dtype for name, (dtype, _) in carried.items()})
        first = (value for _, value in carried.values())
        return self.Loop(most, np.array(True), *first, body=graph, outputs=len(graph.outputs) - 1)

    def _subgraph(self, body: Body, carried: dict[str, str]) -> ir.Graph:
        g = HostGraph(next(self._root._names), self._data, self)
        inputs = {name: ir.val(next(self._root._names), _type(dtype)) for name, dtype in carried.items()}
        for dtype in ("int64", "bool") if carried else ():
            g.input(next(self._root._names), dtype, ())
        g._graph.inputs.extend(inputs.values())
        results = body(g, **inputs)
        made = (x if x.graph is g._graph and x.producer() else g.Identity(x) for x in results)
        g._graph.outputs.extend(list(made))
        return g._graph

    def input(self, name: str, dtype: str, shape: Sequence[int | str], default: Array | None = None) -> ir.Value:
        value = ir.val(name, _type(dtype), ir.Shape(shape))
        self._graph.inputs.append(value)
        if default is not None:
            value.const_value = ir.tensor(default, name=name)
            self._graph.register_initializer(value)
        return value

    def state(self, name: str, first: Array) -> ir.Value:
        """Add an input that is `first` until a model has forwarded a value to it. Its length may change."""
        return self.input(name, first.dtype.name, (f"{name}_length", *first.shape[1:]), default=first)

    def output(self, name: str, value: ir.Value, dtype: str, shape: Sequence[int | str]) -> None:
        value.name, value.dtype, value.shape = name, _type(dtype), ir.Shape(shape)
        self._graph.outputs.append(value)

    def table(self, name: str, values: Array) -> ir.Value:
        """Return a constant that is stored once for all graphs."""
        if (name := f"table.{name}") not in self._data.tensors:
            self._data.add(name, values)
        return self.stored(self._data.tensors[name])

    def stored(self, tensor: ir.TensorProtocol) -> ir.Value:
        if tensor.name not in self._graph.initializers:
            self._graph.register_initializer(ir.val(tensor.name, const_value=tensor))
        return self._graph.initializers[str(tensor.name)]

    def cast(self, x: ir.Value, dtype: str) -> ir.Value:
        return self.Cast(x, to=_type(dtype))

    def any(self, flags: ir.Value) -> ir.Value:
        return self.Greater(self.ReduceSum(self.cast(flags, "int64"), keepdims=0), 0)

    def refuse(self, wrong: ir.Value, message: str) -> ir.Value:
        """Return zero, or fail. ONNX has no assert, but onnxruntime's error names a node that read out of bounds."""
        return self.Gather([0], self.cast(wrong, "int64"), name=message)

    def encode(self, x: ir.Value, encoding: Encoding) -> ir.Value:
        if encoding.integer:
            return self.QuantizeLinear(x, encoding.scale, np.array(encoding.zero_point, encoding.dtype))
        return self.cast(x, encoding.dtype)

    def decode(self, codes: ir.Value, encoding: Encoding) -> ir.Value:
        if encoding.integer:
            return self.DequantizeLinear(codes, encoding.scale, np.array(encoding.zero_point, encoding.dtype))
        return self.cast(codes, "float32")

    def to_graph(self, x: ir.Value, basis: Basis, shape: Sequence[int]) -> ir.Value:
        """Apply `Basis.to_graph`, and give the result this `shape`."""
        if basis.offset is not None:
            x = self.Sub(x, basis.offset)
        if basis.scale is not None:
            x = self.Mul(x, basis.scale)
        if basis.order is not None:
            x = self.Gather(x, basis.order.astype(np.int64), axis=-1)
        if basis.outer is not None and basis.inner is not None:
            blocks = self.Reshape(x, [-1, len(basis.outer), len(basis.inner)])
            x = self.MatMul(basis.outer.T, self.MatMul(blocks, basis.inner))
        return self.Reshape(x, shape)

    def to_checkpoint(self, x: ir.Value, basis: Basis, shape: Sequence[int]) -> ir.Value:
        if basis.outer is not None and basis.inner is not None:
            blocks = self.Reshape(x, [-1, len(basis.outer), len(basis.inner)])
            x = self.MatMul(basis.outer, self.MatMul(blocks, basis.inner.T))
        x = self.Reshape(x, shape)
        if basis.order is not None:
            x = self.Gather(x, np.argsort(basis.order), axis=-1)
        if basis.scale is not None:
            x = self.Div(x, basis.scale)
        return x if basis.offset is None else self.Add(x, basis.offset)

    def save(self, keys: Sequence[GraphKey], **facts: Any) -> PipelineStage:
        """Write the graph. An output `next_x` becomes `x` for the models and the steps that follow."""
        inputs, outputs = ([str(port.name) for port in ports] for ports in (self._graph.inputs, self._graph.outputs))
        kept = {name: name.removeprefix("next_") for name in outputs if name.startswith("next_")}
        facts.setdefault("forward", kept)
        stage = PipelineStage(str(self._graph.name), inputs, outputs, keys, **facts)
        model = ir.to_proto(ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="sparkport"))
        Path(self._data.path.parent, stage.file).write_bytes(model.SerializeToString(deterministic=True))
        return stage

    def _value(self, x: Operand) -> ir.Value:
        if isinstance(x, ir.Value):
            return x
        values = x if isinstance(x, np.ndarray) else np.array(x, np.float32 if isinstance(x, float) else np.int64)
        return self.stored(ir.tensor(values.copy(), name=next(self._root._names)))


def _type(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))
