"""A step of genai's pipeline, and a builder for the small graphs that do the host's work on the CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array, Encoding
from sparkport.runtime.bundle.manifest import GraphKey

_OPSET, _IR_VERSION = 23, 10

Operand = ir.Value | Array | int | float | Sequence[int]


@dataclass(frozen=True)
class Stage:
    """`keys` are the kinds of step that it runs in. `forward` renames outputs for the stages after it."""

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
    """`graph.Add(a, 1)` adds a node. Python's numbers become int64 and float32 constants."""

    def __init__(self, name: str, data: DataFile) -> None:
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name=name)
        self._data = data

    def __getattr__(self, kind: str) -> Any:
        def node(*inputs: Operand, name: str | None = None, outputs: int = 1, **attributes: Any) -> Any:
            made = ir.node(kind, [self._value(x) for x in inputs], attributes, num_outputs=outputs, name=name)
            self._graph.append(made)
            return made.outputs[0] if outputs == 1 else made.outputs

        return node

    def input(self, name: str, dtype: str, shape: Sequence[int | str], default: Array | None = None) -> ir.Value:
        value = ir.val(name, _type(dtype), ir.Shape(shape))
        self._graph.inputs.append(value)
        if default is not None:
            value.const_value = ir.tensor(default, name=name)
            self._graph.register_initializer(value)
        return value

    def output(self, name: str, value: ir.Value, dtype: str, shape: Sequence[int | str]) -> None:
        value.name, value.dtype, value.shape = name, _type(dtype), ir.Shape(shape)
        self._graph.outputs.append(value)

    def table(self, name: str, values: Array) -> ir.Value:
        """A constant that is stored once for all graphs."""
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
        """Zero, or an error. ONNX has no assert, but onnxruntime's error names the node that read out of bounds."""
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
        """`Basis.to_graph`, with the result in `shape`."""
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

    def save(self, keys: Sequence[GraphKey], **facts: Any) -> Stage:
        inputs, outputs = ([str(port.name) for port in ports] for ports in (self._graph.inputs, self._graph.outputs))
        stage = Stage(str(self._graph.name), inputs, outputs, keys, **facts)
        model = ir.to_proto(ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="sparkport"))
        Path(self._data.path.parent, stage.file).write_bytes(model.SerializeToString(deterministic=True))
        return stage

    def _value(self, x: Operand) -> ir.Value:
        if isinstance(x, ir.Value):
            return x
        values = x if isinstance(x, np.ndarray) else np.array(x, np.float32 if isinstance(x, float) else np.int64)
        return self.stored(ir.tensor(values.copy(), name=f"constant{len(self._graph.initializers)}"))


def _type(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))
