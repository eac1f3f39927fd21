"""Find where a packed checkpoint keeps each tensor of its source, by names and shapes alone."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparkport.models.formats.mlx import MlxReader
from sparkport.models.formats.names import bare
from sparkport.models.formats.packed import PackedReader
from sparkport.models.formats.reader import Shape, Tensor, flat_shape
from sparkport.models.formats.safetensors import Safetensors

HEAD, EMBEDDING = "lm_head", "embed_tokens"

_SPELLINGS = (
    (r"\.weight$", ""),
    (r"^(embedding|wte)$", EMBEDDING),
    (r"\.router\.layer$", ".router"),
    (r"moe\.input_linear$", "moe.experts.gate_up_proj"),
    (r"moe\.output_linear$", "moe.experts.down_proj"),
    (r"\.(experts\.switch_glu|switch_mlp)\.", ".experts."),
    *((rf"\.w{number}$", f".{name}_proj") for number, name in ((1, "gate"), (2, "down"), (3, "up"))),
)
_EXPERT = re.compile(r"(.*\.experts)\.(?:(\d{1,9})\.)?(gate_up|gate|up|down)_proj")
# For these, mlx-lm adds the 1 of a gain of 1 + w as it converts.
_SHIFTED_NORMS = {
    ("qwen3_5", "qwen3_next"): re.compile(r"^norm$|\.(input_layernorm|post_attention_layernorm|q_norm|k_norm)$"),
    ("step3p5",): re.compile("norm"),
}


@dataclass(frozen=True)
class Segment:
    """Rows of the packed tensor that has this name and shape, counted through all its experts."""

    name: str
    shape: Shape
    rows: range


@dataclass(frozen=True)
class Counterpart:
    """A source tensor's place in the packed checkpoint: `segments` hold it, with axes `swapped` and `shift` added."""

    name: str
    original: Tensor
    segments: list[Segment]
    swapped: tuple[int, int] | None = None
    shift: int = 0

    def expected(self) -> Tensor:
        """Return the source's values as the packed checkpoint would store them, as one matrix or vector."""
        if not self.swapped and not self.shift:
            return self.original.flat()
        values = self.original.read(range(self.original.shape[0])).swapaxes(*self.swapped or (0, 0))
        values = (values + values.dtype.type(1) if self.shift else values).reshape(flat_shape(values.shape))
        return Tensor(values.shape, values.dtype, lambda rows: values[rows.start : rows.stop])

    def decoded(self, reader: PackedReader) -> np.ndarray:
        """Return the packed checkpoint's values in the source's layout, in float32."""
        shape = self.segments[0].shape if self.swapped else self.original.shape
        values, at = np.empty(flat_shape(shape), np.float32), 0
        for segment in self.segments:
            tensor = reader.tensor(segment.name, segment.shape).flat()
            for block in tensor.blocks(segment.rows):
                values[at : (at := at + len(block))] = tensor.read(block)
        values -= self.shift
        return np.ascontiguousarray(values.reshape(shape).swapaxes(*self.swapped or (0, 0)))


def key_of(name: str) -> str:
    """Return a key that is equal for all the ways in which tools spell one tensor's name."""
    key = bare(name)
    for pattern, spelling in _SPELLINGS:
        key = re.sub(pattern, spelling, key)
    return key


def find_counterparts(reader: PackedReader, source: Safetensors, config: dict[str, Any]) -> list[Counterpart]:
    """Return the counterpart of each source tensor that the packed checkpoint has at all."""
    stored = {key_of(name): name for name in reader.names()}
    originals = {key_of(name): (name, source.tensor(name)) for name in source.names()}
    if HEAD not in originals and EMBEDDING in originals:  # quantisers untie the head to round it
        originals[HEAD] = ("lm_head.weight", originals[EMBEDDING][1])
    experts = Counter((match[1], match[3]) for key in originals if (match := _EXPERT.fullmatch(key)))
    found = []
    for key, (name, tensor) in originals.items():
        if key in stored:
            whole = Counterpart(name, tensor, [_whole(stored[key], tensor.shape)])
            found.append(_as_mlx(whole, key, str(config.get("model_type"))) if isinstance(reader, MlxReader) else whole)
        elif (match := _EXPERT.fullmatch(key)) and (parts := _of_experts(match, tensor.shape, experts, stored)):
            found.append(Counterpart(name, tensor, parts))
    return found


def _whole(name: str, shape: Shape) -> Segment:
    return Segment(name, shape, range(flat_shape(shape)[0]))


def _as_mlx(found: Counterpart, key: str, model_type: str) -> Counterpart:
    shape = list(found.original.shape)
    if len(shape) == 1:
        rules = _SHIFTED_NORMS.items()
        return replace(found, shift=any(model_type.startswith(types) and norms.search(key) for types, norms in rules))
    if len(shape) == 3 and "conv" in key:
        return replace(found, swapped=(1, 2), segments=[_whole(found.segments[0].name, (shape[0], *shape[:0:-1]))])
    if model_type == "gpt2" and ".c_" in key:  # transformers keeps these as [in, out]
        return replace(found, swapped=(0, 1), segments=[_whole(found.segments[0].name, tuple(shape[::-1]))])
    return found


def _of_experts(
    match: re.Match[str], shape: Shape, counts: Counter[tuple[str, str]], stored: dict[str, str]
) -> list[Segment] | None:
    """Return the segments of an expert's tensor. Either side may stack its experts; the source may fuse gate and up."""
    layer, number, matrices = match[1], match[2], match[3].split("_")
    if len(shape) != (2 if number else 3):
        return None
    count, one = counts[layer, match[3]] if number else shape[0], (shape[-2] // len(matrices), shape[-1])
    segments = []
    for expert in [int(number)] if number else range(count):
        for matrix in matrices:
            if own := stored.get(f"{layer}.{expert}.{matrix}_proj"):
                segments.append(_whole(own, one))
            elif stack := stored.get(f"{layer}.{matrix}_proj"):
                segments.append(Segment(stack, (count, *one), range(expert * one[0], (expert + 1) * one[0])))
            else:
                return None
    return segments
