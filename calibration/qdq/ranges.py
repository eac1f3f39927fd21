"""Record the activations' ranges, and choose their encodings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from sparkport.calibration.recipe import Recipe
from sparkport.export.builder import MOVING_OPS, stage_of
from sparkport.export.description import Description, Stage
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array, Encoding
from sparkport.runtime.engine.masks import MASKED

# How many times the largest value seen a range holds, at 16 bits and at 8, where a bit is dearer.
_HEADROOM = 2.0, 1.0
_HEADROOM_OF_FEW = 4.0, 1.25
_MANY_TOKENS = 1024
# exp(-16) is a hundredth of the probabilities' step.
_MASK_MARGIN = 16.0
# Steps of 1/32, in a range of ±1,024, leave the probabilities about 40 dB. Steps of 1/256 are as good as none.
_COARSE_SCORES, _FINE_SCORES = 1024.0, 128.0
_SMALLEST_PEAK = 1e-6
# First tokens get the usual headroom up to this many ordinary ranges. Past that they are huge, and all much alike.
_ROOMY_OPENING, _HUGE_HEADROOM = 4.0, 1.15
# A stream that is wider than so many ordinary ranges lets its huge rows clip, while their direction holds this well.
_WIDEST_STREAM, _DIRECTION_ERROR = 64.0, 0.01
_UNIT = Encoding(dtype="uint16", scale=2.0**-16)


@dataclass
class Ranges:
    """The largest magnitude that each stage has shown, with a sequence's first tokens kept apart."""

    peaks: dict[str, float] = field(default_factory=dict)
    openings: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    """The two rows of first tokens that reach lowest and highest in a stage."""
    channels: dict[str, dict[str, tuple[Array, Array]]] = field(default_factory=dict)
    """For a biased stage's tensors, each channel's smallest and largest magnitude."""
    heads: dict[str, Array] = field(default_factory=dict)
    """For a stage of scores, each head's largest magnitude."""

    def reach(self, stage: str, headroom: float) -> float:
        """Return the magnitude that a symmetric range must hold."""
        low, high = self.limits(stage, headroom)
        return max(-low, high)

    def limits(self, stage: str, headroom: float) -> tuple[float, float]:
        """Return the least and the most that a range must hold."""
        usual, (lowest, highest) = self._usual(stage, headroom), self.openings.get(stage, np.zeros((2, 1)))
        below, above = (
            max(usual, peak * min(headroom, _HUGE_HEADROOM), min(peak * headroom, _ROOMY_OPENING * usual))
            for peak in (-float(lowest.min()), float(highest.max()))
        )
        return -below, above

    def stream_limits(self, stage: str, headroom: float) -> tuple[float, float]:
        """Return the stream's limits. Norms read only a row's direction, so a huge row may clip to spare the others."""
        (low, high), widest = self.limits(stage, headroom), _WIDEST_STREAM * self._usual(stage, headroom)
        while (half := max(-low, high) / 2) > widest and stage in self.openings:
            row = max(self.openings[stage], key=np.linalg.norm)
            exact, clipped = (values / np.linalg.norm(values) for values in (row, row.clip(-half, half)))
            if np.linalg.norm(clipped - exact) > _DIRECTION_ERROR:
                break
            low, high = max(low, -half), min(high, half)
        return low, high

    def _usual(self, stage: str, headroom: float) -> float:
        """Return the range that ordinary tokens need. A bias is the same for every text, so it gets no headroom."""
        varying = [(low + headroom * (high - low)).max() for low, high in self.channels.get(stage, {}).values()]
        return max(float(max(varying)) if varying else self.peaks[stage] * headroom, _SMALLEST_PEAK)

    def observe_stage(self, stage: Stage, tensor: str, values: Array, opening_rows: int = 0) -> None:
        """Widen a stage's range to hold one tensor. Scores are read after the mask, so masked ones do not count."""
        if stage.range == "masked_scores":
            self._observe_scores(stage, values)
        else:
            self.observe(stage.name, values, 0 if stage.heads else opening_rows)
        if stage.biased and values.shape[-2] > 1:
            seen, sizes = self.channels.setdefault(stage.name, {}), np.abs(values)
            low, high = seen.get(tensor, (np.inf, 0))
            seen[tensor] = np.minimum(low, sizes.min(-2)), np.maximum(high, sizes.max(-2))

    def _observe_scores(self, stage: Stage, masked: Array) -> None:
        assert stage.heads is not None
        rows = masked[0, :, : stage.heads // masked.shape[1] * stage.queries].reshape(stage.heads, -1)
        peaks = np.abs(rows).max(1, initial=0, where=~(rows <= MASKED / 2))
        self.heads[stage.reads[0]] = np.maximum(self.heads.get(stage.reads[0], 0), peaks)
        self.observe(stage.reads[0], peaks)

    def observe(self, stage: str, values: Array, opening_rows: int = 0) -> None:
        """Widen a stage's range. If `values` are [1, tokens, ...], their first `opening_rows` are kept apart."""
        if opening_rows:
            rows, values = np.split(values.reshape(values.shape[1], -1), [opening_rows])
            found = [
                rows[rows.min(1).argmin()].copy(),
                rows[rows.max(1).argmax()].copy(),
                *self.openings.get(stage, ()),
            ]
            self.openings[stage] = min(found, key=np.min), max(found, key=np.max)
        if values.size:
            peak = float(np.maximum(values.max(), -values.min()))
            self.peaks[stage] = float(np.maximum(self.peaks.get(stage, 0.0), peak))


def is_observed(stages: Description, value: ir.Value) -> bool:
    """Return whether a tensor's range comes from data."""
    producer, stage = value.producer(), stages[stage_of(value)]
    if producer is None or stage.range not in ("observed", "masked_scores", "cache"):
        return False
    # Of the ops that move data, only a join of different stages can hold anything new.
    joined = producer.inputs if producer.op_type == "Concat" else ()
    return producer.op_type not in MOVING_OPS or any(
        part is not None and stage_of(part) != stage.name for part in joined
    )


def choose_encodings(
    stages: Description, ranges: Ranges, recipe: Recipe, tokens: int, fixed: Mapping[str, Encoding]
) -> dict[str, Encoding]:
    """Return an encoding for every stage of a slice, after `tokens` tokens have shown their `ranges`."""
    wide, narrow = _HEADROOM if tokens >= _MANY_TOKENS else _HEADROOM_OF_FEW

    def reach(stage: str, headroom: float = wide) -> float:
        return ranges.reach(stage, recipe.headroom(stage) or headroom)

    def choose(stage: Stage) -> Encoding:
        match stage.range:
            case "float":
                return Encoding()
            case "unit":
                return _UNIT
            case "rotary":
                return symmetric(stage.peak)
            case "mask":
                # Deep enough to take any score below the floor of the masked scores, whatever its slot holds.
                widest = max(reach(name) for name, other in stages.items() if other.range == "scores")
                return spanning(-2 * (widest + _MASK_MARGIN), 0.0)
            case "masked_scores":
                return spanning(-reach(stage.reads[0]) - _MASK_MARGIN, reach(stage.reads[0]))
            case "logarithm":
                return spanning(math.log(_UNIT.scale), 0.0)
            case "observed" if stage.space == "stream":  # a huge row has one sign, see `spread_evenly`
                low, high = ranges.stream_limits(stage.name, recipe.headroom(stage.name) or wide)
                return symmetric(high) if low == -high else spanning(low, high)
            case "observed" if stage.summed_in_parts:  # a part of the sum can be as large as any value
                return symmetric(
                    max(
                        reach(stage.name),
                        *(ranges.peaks.get(n, 0.0) for n in stage.reads if stages[n].range == "cache"),
                    )
                )
            case "cache" if recipe.kv_bits == 8:
                return symmetric(reach(stage.name, narrow), "uint8")
            case "cache":  # as uint16, QNN would quietly narrow K and V to 8 bits
                return symmetric(reach(stage.name), "int16")
        return symmetric(reach(stage.name))

    return {name: fixed.get(name) or choose(stage) for name, stage in stages.items()}


def ranges_by_head(
    stages: Description, ranges: Ranges, encodings: Mapping[str, Encoding]
) -> tuple[dict[str, Encoding], dict[str, Basis]]:
    """Give each head its own range of scores, in the layers where a few heads' huge scores would coarsen the rest.

    Return the encodings of those heads, and for each layer the basis that reads their codes with the layer's encoding.
    """
    own, bases = {}, {}
    for masked in (stage for stage in stages.values() if stage.range == "masked_scores"):
        scores = masked.reads[0]
        widest, peaks = encodings[scores].range[1], ranges.heads[scores]
        if widest <= _COARSE_SCORES or peaks.min() > peaks.max() / 2:
            continue
        reaches = np.maximum(widest * peaks / peaks.max(), _FINE_SCORES)
        for head, reach in enumerate(reaches.tolist()):
            own[f"{scores}#{head}"] = symmetric(reach)
            own[f"{masked.name}#{head}"] = spanning(-reach - _MASK_MARGIN, reach)
        bases[scores] = Basis(scale=(widest / reaches)[:, None, None])
    return own, bases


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
