"""Put quantised weights into a slice's data file, under the names that the QDQ pass looks for."""

import re
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from sparkport.calibration.qdq.ranges import constant_encoding
from sparkport.calibration.qdq.rounding import Rounded, round_matrix
from sparkport.export.builder import stage_of
from sparkport.export.description import WeightRole
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.encoding import Array, Encoding, Tensors
from sparkport.runtime.bundle.manifest import WeightFormat

_LEAST_MULTIPLIER = 1.25 * 2.0**-24
"""The NPU saturates a product's channel whose input scale * weight scale / output scale is below 2**-24."""


def matrix_stage(name: str) -> str:
    """Return the name by which a recipe knows a matrix."""
    return "head" if name.startswith("head.") else re.sub(r"(\.\d+)?\.weight$", "", name)


def zeros_name(shape: Sequence[int]) -> str:
    """Return the name of the zero points that 4-bit matrices of one shape share. QNN needs them written out."""
    return f"zeros.{shape[0]}x{shape[1]}"


class WeightPacker:
    def __init__(self, data: DataFile) -> None:
        self._data = data
        self.formats: dict[str, WeightFormat] = {}
        self._scales: Tensors = {}

    def matrix(self, name: str, rounded: Rounded) -> None:
        """Store one of the model's own matrices."""
        self.formats[name] = rounded.format
        self._rounded(name, rounded)

    def constant(self, name: str, values: Array, role: WeightRole) -> None:
        """Store a norm's gain, a bias, or what a change of basis applies at run time."""
        if role == "float":
            self._data.add(name, values)
            return
        if role == "mix":
            self._rounded(name, round_matrix(values, 8))
            return
        encoding = constant_encoding(values)
        self._data.add(name, encoding.encode(values))
        for part, value in (("scale", np.float32(encoding.scale)), ("zero_point", np.uint16(encoding.zero_point))):
            self._data.tensors[f"{name}.{part}"] = ir.tensor(np.array(value), name=f"{name}.{part}")

    def lift_scales(self, graph: ir.Graph, encodings: Mapping[str, Encoding]) -> None:
        """Raise the scales that are too small for the NPU. Such a channel's outputs stay near zero."""
        for node in graph:
            if node.op_type != "MatMul":
                continue
            x, weight = (value for value in node.inputs if value is not None)
            if (name := str(weight.name).partition("#")[0]) in self._scales:
                read, written = (encodings[stage_of(value)].scale for value in (x, node.outputs[0]))
                if self._scales[name].min() < (least := np.float32(_LEAST_MULTIPLIER * written / read)):
                    self._scale(name, np.maximum(self._scales[name], least))

    def _scale(self, name: str, scale: Array) -> None:
        self._scales[name] = scale
        self._data.add(f"{name}.scale", scale)

    def _rounded(self, name: str, rounded: Rounded) -> None:
        self._data.add(name, rounded.codes if rounded.blocks is None else rounded.codes.astype(ml_dtypes.int4))
        self._scale(name, rounded.scale)
        if rounded.blocks is not None:
            self._data.add(f"{name}.blocks", rounded.blocks)
            if (zeros := zeros_name(rounded.blocks.shape)) not in self._data.tensors:
                self._data.add(zeros, np.zeros(rounded.blocks.shape, ml_dtypes.int4))
