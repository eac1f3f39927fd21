"""The pass from a float graph, a table of encodings and stored weights to a QDQ graph.

Each tensor keeps its name, and is now the integer one: between its op's QuantizeLinear and its readers'
DequantizeLinear.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sparkport.calibration.qdq.ranges import constant_encoding
from sparkport.calibration.qdq.weights import zeros_name
from sparkport.export.builder import empty_graph, stage_of, stored_tensor
from sparkport.runtime.bundle.encoding import Array, Encoding


def quantise_graph(
    source: ir.Graph, encodings: Mapping[str, Encoding], stored: Mapping[str, ir.TensorProtocol]
) -> ir.Graph:
    """Return `source` in QDQ form. `stored` holds each weight's codes, `.scale`, and `.blocks` or `.zero_point`."""
    return _Pass(source, encodings, stored).graph


class _Pass:
    def __init__(
        self, source: ir.Graph, encodings: Mapping[str, Encoding], stored: Mapping[str, ir.TensorProtocol]
    ) -> None:
        self.graph, self._encodings, self._stored = empty_graph(str(source.name)), encodings, stored
        self._codes: dict[ir.Value, ir.Value] = {}
        self._places: dict[ir.Value, ir.Value] = {}
        self.graph.inputs.extend(self._integer(value) for value in source.inputs if "stage" in value.metadata_props)
        for node in source:
            rounded = self._encodings[stage_of(node.outputs[0])].integer
            inputs = [self._read(value, rounded) for value in node.inputs if value is not None]
            # An Identity only marks a change of encoding, which is a DequantizeLinear and a QuantizeLinear.
            results = inputs if node.op_type == "Identity" else self._copy(node, inputs)
            for value, result in zip(node.outputs, results, strict=True):
                if value.dtype == ir.DataType.INT64:
                    self._places[value], result.name = result, value.name
                elif not rounded:
                    self._codes[value], result.name, result.type, result.shape = (
                        result,
                        value.name,
                        value.type,
                        value.shape,
                    )
                    result.metadata_props.update(value.metadata_props)
                else:
                    self._node("QuantizeLinear", [result, *self._parameters(value)], self._integer(value))
        self.graph.outputs.extend(self._codes[value] for value in source.outputs)

    def _copy(self, node: ir.Node, inputs: Sequence[ir.Value]) -> Sequence[ir.Value]:
        outputs = [ir.val(f"{value.name}@real") for value in node.outputs]
        self.graph.append(ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=outputs, name=node.name))
        return outputs

    def _integer(self, value: ir.Value) -> ir.Value:
        dtype = ir.DataType.from_numpy(np.dtype(self._encodings[stage_of(value)].dtype))
        self._codes[value] = ir.val(value.name, dtype, value.shape, metadata_props=dict(value.metadata_props))
        return self._codes[value]

    def _read(self, value: ir.Value, rounded: bool) -> ir.Value:
        """Return an op's input as real numbers. An op that is not `rounded` keeps its constants in floats."""
        name = str(value.name)
        if value in self._codes and not self._encodings[stage_of(value)].integer:
            return self._codes[value]
        if value in self._codes:
            return self._dequantise(name, [self._codes[value], *self._parameters(value)])
        if value in self._places:
            return self._places[value]
        if value.const_value is None:
            return self._weight(name)
        array = value.const_value.numpy()
        if array.dtype == np.int64 or not rounded:
            return self._inline(name, array)
        encoding = self._encodings[stage_of(value)] if "stage" in value.metadata_props else constant_encoding(array)
        return self._dequantise(name, [self._inline(name, encoding.encode(array)), *self._scalars(name, encoding)])

    def _weight(self, name: str) -> ir.Value:
        codes, (name, mark, part) = self._external(name), name.partition("#")
        if f"{name}.scale" not in self._stored:
            return codes
        scale = self._external(f"{name}.scale")
        if f"{name}.zero_point" in self._stored:
            return self._dequantise(name, [codes, scale, self._external(f"{name}.zero_point")])
        if f"{name}.blocks" not in self._stored:
            return self._dequantise(name, [codes, scale], axis=1)
        scales = self._dequantise(f"{name}.blocks", [self._external(f"{name}.blocks{mark}{part}"), scale], axis=1)
        block = self._stored[name].shape.numpy()[0] // self._stored[f"{name}.blocks"].shape.numpy()[0]
        zeros = self._external(zeros_name(self._stored[f"{name}.blocks"].shape.numpy()) + mark + part)
        return self._dequantise(name, [codes, scales, zeros], axis=0, block_size=block)

    def _dequantise(self, name: str, inputs: Sequence[ir.Value], **attributes: Any) -> ir.Value:
        return self._node("DequantizeLinear", inputs, ir.val(f"{name}@{len(self.graph)}"), **attributes)

    def _parameters(self, value: ir.Value) -> list[ir.Value]:
        """Return a tensor's scale and zero point. A piece of a stage, such as `layer0.scores#3`, may have its own."""
        stage = stage_of(value)
        piece = f"{stage}#{str(value.name).partition('#')[2]}"
        name = piece if piece in self._encodings else stage
        return self._scalars(name, self._encodings[name])

    def _scalars(self, name: str, encoding: Encoding) -> list[ir.Value]:
        return [
            self._inline(f"{name}.scale", np.array(encoding.scale, np.float32)),
            self._inline(f"{name}.zero_point", np.array(encoding.zero_point, encoding.dtype)),
        ]

    def _inline(self, name: str, array: Array) -> ir.Value:
        return self._initializer(name, ir.Tensor(array, name=name))

    def _external(self, name: str) -> ir.Value:
        return self._initializer(name, stored_tensor(name, self._stored))

    def _initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        if name not in self.graph.initializers:
            self.graph.register_initializer(ir.val(name, const_value=tensor))
        return self.graph.initializers[name]

    def _node(self, kind: str, inputs: Sequence[ir.Value], output: ir.Value, **attributes: Any) -> ir.Value:
        self.graph.append(ir.node(kind, inputs, attributes, outputs=[output], name=f"{kind}{len(self.graph)}"))
        return output
