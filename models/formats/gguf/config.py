"""A Hugging Face config from a GGUF file's metadata."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from sparkport.models.architectures.base import FIX
from sparkport.models.formats.gguf.gemma import Gemma3, Gemma4
from sparkport.models.formats.gguf.metadata import Metadata, Uniform, Unscaled
from sparkport.models.formats.gguf.reader import ROPE_DIVISORS, GgufReader
from sparkport.runtime.bundle.spec import Width
from sparkport.runtime.errors import SparkportError

_LLAMA3_CONTEXT = 8192


def read_config(reader: GgufReader) -> dict[str, Any]:
    return _METADATA.get(reader.architecture, _Llama).read(reader).config(reader)


class _Plain(Uniform, Unscaled):
    expert_count: Annotated[int, Field(ge=0, le=0)] = 0
    expert_used_count: Annotated[int, Field(ge=0, le=0)] = 0
    attention__sliding_window: int | None = None
    attention__sliding_window_pattern: list[bool] | None = None
    rope__freq_base_swa: PositiveFloat | None = None
    rope__dimension_count_swa: Width | None = None


class _Spark(_Plain):
    def config(self, reader: GgufReader) -> dict[str, Any]:
        if ROPE_DIVISORS in reader.entries or self.attention__sliding_window_pattern is None:
            raise SparkportError(f"{reader.where} has {ROPE_DIVISORS}, or no sliding_window_pattern. {FIX}")
        pattern = self.attention__sliding_window_pattern
        return super().config(reader) | {
            # llama.cpp's converter accepts no other activation or gate, and so stores neither.
            "hidden_act": "gelu",
            "headwise_attn_output_gate": True,
            "gate_attn_act_mode": "sigmoid",
            "sliding_window": self.attention__sliding_window,
            "layer_types": ["sliding_attention" if sliding else "full_attention" for sliding in pattern],
            "rope_parameters": {
                "full_attention": self._rope(self.rope__freq_base, self.rope__dimension_count),
                "sliding_attention": self._rope(self.rope__freq_base_swa, self.rope__dimension_count_swa),
            },
        }

    def _rope(self, theta: float | None, dims: int | None) -> dict[str, Any]:
        factor = dims / self.head_dim if dims else None
        if factor and int(self.head_dim * factor) != dims:
            factor = math.nextafter(factor, math.inf)
        return {"rope_theta": theta, "partial_rotary_factor": factor}


class _Llama(_Plain):
    def config(self, reader: GgufReader) -> dict[str, Any]:
        head_dim, theta = self.head_dim, self.rope__freq_base or 10000.0
        if self.rope__dimension_count not in (None, head_dim) or self.attention__sliding_window:
            raise SparkportError(
                f"{reader.where} has a partial rotary or a sliding window, unlike its architecture. {FIX}"
            )
        rope = {"rope_type": "default", "rope_theta": theta}
        if ROPE_DIVISORS in reader.entries:
            tensor = reader.decoded(ROPE_DIVISORS)
            fits = tensor.shape == (head_dim // 2,) and head_dim % 2 == 0 and head_dim > 2
            scaling = _llama3_scaling(tensor.read(range(head_dim // 2)).astype(np.float64), theta) if fits else None
            if scaling is None:
                raise SparkportError(
                    f"{reader.where} scales its rotary frequencies in a way other than Llama 3's. {FIX}"
                )
            rope |= scaling
        return super().config(reader) | {"hidden_act": "silu", "rope_parameters": rope}


class _Granite(_Llama):
    logit_scale: PositiveFloat
    embedding_scale: PositiveFloat = 1.0
    residual_scale: PositiveFloat = 1.0
    attention__scale: PositiveFloat | None = None
    rope__scaling__finetuned: Literal[True] = True
    """llama.cpp's switch for Granite's rotary as a whole."""

    def config(self, reader: GgufReader) -> dict[str, Any]:
        return super().config(reader) | {
            "logits_scaling": self.logit_scale,
            "embedding_multiplier": self.embedding_scale,
            "residual_multiplier": self.residual_scale,
            "attention_multiplier": self.attention__scale or self.head_dim**-0.5,
        }


class _GraniteMoe(_Granite):
    expert_count: Width
    expert_used_count: Width

    def config(self, reader: GgufReader) -> dict[str, Any]:
        experts = {"num_local_experts": self.expert_count, "num_experts_per_tok": self.expert_used_count}
        return super().config(reader) | experts


_METADATA: dict[str, type[Metadata]] = {
    "spark2_5": _Spark,
    "granite": _Granite,
    "granitemoe": _GraniteMoe,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}


@np.errstate(all="ignore")
def _llama3_scaling(divisors: np.ndarray, theta: float) -> dict[str, Any] | None:
    """Parameters that give these divisors of the frequencies, which are all that the file keeps.

    Llama 3 blends from frequency / factor to frequency along a line in the turns made over the original context.
    """
    factor = float(divisors.max())
    if (divisors == 1).all():
        return {}
    turns = _LLAMA3_CONTEXT / (2 * np.pi) * theta ** -(np.arange(len(divisors)) / len(divisors))
    blend = (factor / divisors - 1) / (factor - 1)
    slopes = np.diff(blend) / np.diff(turns)
    steepest = slopes.argmax()  # a step that crosses an end of the line is flatter than the line
    low = turns[steepest] - blend[steepest] / slopes[steepest]
    low, high = (float(f"{end:.6g}") for end in (low, low + 1 / slopes[steepest]))
    line = np.clip((turns - low) / (high - low), 0, 1)
    if not (0 < low < high and np.allclose(factor / (1 + line * (factor - 1)), divisors, rtol=1e-4)):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
    }
