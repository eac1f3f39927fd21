"""Where activation scales are chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from calibration.recipe import Recipe
from export.builder import MOVING_OPS, stage_of
from runtime.cache import MASKED
from runtime.encoding import Array, Encoding

# How many times the largest value seen a range holds, at 16 bits and at 8, where a bit is dearer.
_HEADROOM = 2.0, 1.0
_HEADROOM_OF_FEW = 4.0, 1.25
_MANY_TOKENS = 1024
# exp(-16) is a hundredth of the probabilities' step.
_MASK_MARGIN = 16.0
_SMALLEST_PEAK = 1e-6
_UNIT = Encoding(dtype="uint16", scale=2.0**-16)


@dataclass
class Ranges:
    """The largest magnitude that each stage has shown."""

    peaks: dict[str, float] = field(default_factory=dict)

    def observe(self, stage: str, values: Array) -> None:
        if stage.endswith(".masked_scores"):
            stage, values = stage.replace("masked_", ""), values[values > MASKED / 2]
        if values.size:
            peak = float(np.maximum(values.max(), -values.min()))
            self.peaks[stage] = float(np.maximum(self.peaks.get(stage, 0.0), peak))


def is_observed(value: ir.Value) -> bool:
    """Whether its range comes from data. Scores are read after the mask, which tells the ones that count."""
    producer, stage = value.producer(), stage_of(value)
    if producer is None or producer.op_type in ("Softmax", "Sigmoid"):
        return False
    if producer.op_type in MOVING_OPS:  # only a join of different stages can hold anything new
        return any(
            part is not None and stage_of(part) != stage for part in producer.inputs if producer.op_type == "Concat"
        )
    return not stage.startswith("sin_") and not stage.endswith(".scores")


def choose_encodings(
    graph: ir.Graph, peaks: Mapping[str, float], recipe: Recipe, tokens: int, fixed: Mapping[str, Encoding]
) -> dict[str, Encoding]:
    """An encoding for every stage of a slice's float graph, after `tokens` tokens have shown their `peaks`."""
    wide, narrow = _HEADROOM if tokens >= _MANY_TOKENS else _HEADROOM_OF_FEW

    def reach(stage: str, headroom: float = wide) -> float:
        return peaks[stage] * (recipe.headroom(stage) or headroom)

    encodings = dict(fixed)
    values = [value for value in graph.inputs if "stage" in value.metadata_props]
    for value in values + [value for node in graph for value in node.outputs]:
        stage, producer = stage_of(value), value.producer()
        if stage in encodings:
            continue
        if producer is not None and producer.op_type in ("Softmax", "Sigmoid"):
            encodings[stage] = _UNIT
        elif stage.startswith(("cos_", "sin_")):
            encodings[stage] = symmetric(1.0)
        elif stage.startswith("mask_"):
            # Deep enough to take any score below the floor of the masked scores, whatever its slot holds.
            widest = max(reach(name) for name in peaks if name.endswith(".scores"))
            encodings[stage] = spanning(-2 * (widest + _MASK_MARGIN), 0.0)
        elif stage.endswith(".masked_scores"):
            scores = reach(stage.replace("masked_", ""))
            encodings[stage] = spanning(-scores - _MASK_MARGIN, scores)
        elif stage.endswith("_cache") and recipe.kv_bits == 8:
            encodings[stage] = symmetric(reach(stage, narrow), "uint8")
        else:
            # As uint16, QNN would quietly narrow K and V to 8 bits.
            encodings[stage] = symmetric(reach(stage), "int16" if stage.endswith("_cache") else "uint16")
    return encodings


def symmetric(peak: float, dtype: str = "uint16") -> Encoding:
    codes = np.iinfo(dtype)
    zero_point = (codes.min + codes.max + 1) // 2
    scale = np.float32(max(peak, _SMALLEST_PEAK) / (codes.max - zero_point))
    return Encoding.model_validate({"dtype": dtype, "scale": float(scale), "zero_point": zero_point})


def spanning(low: float, high: float) -> Encoding:
    scale = float(np.float32((high - low) / 65535))
    return Encoding(dtype="uint16", scale=scale, zero_point=round(-low / scale))


def constant_encoding(values: Array) -> Encoding:
    low, high = float(values.min()), float(values.max())
    return spanning(0.0, high) if low >= 0 and high > 0 else symmetric(max(-low, high))
