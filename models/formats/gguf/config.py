"""A Hugging Face config from a GGUF file's metadata."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from sparkport.models.architectures.base import FIX
from sparkport.models.formats.gguf.gemma import Gemma3, Gemma4
from sparkport.models.formats.gguf.hybrids import Lfm2, Qwen35
from sparkport.models.formats.gguf.metadata import Metadata, Uniform, Unscaled
from sparkport.models.formats.gguf.reader import LONGROPE, ROPE_DIVISORS, GgufReader
from sparkport.runtime.bundle.spec import Width
from sparkport.runtime.errors import SparkportError

_LLAMA3_CONTEXT = 8192


def read_config(reader: GgufReader) -> dict[str, Any]:
    return _METADATA.get(reader.architecture, _Llama).read(reader).config(reader)


class _Plain(Uniform):
    expert_count: Annotated[int, Field(ge=0, le=0)] = 0
    expert_used_count: Annotated[int, Field(ge=0, le=0)] = 0
    attention__sliding_window: int | None = None
    attention__sliding_window_pattern: list[bool] | None = None
    rope__freq_base_swa: PositiveFloat | None = None
    rope__dimension_count_swa: Width | None = None


class _Spark(_Plain, Unscaled):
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
        return {"rope_theta": theta, "partial_rotary_factor": self.share_of_head(dims) if dims else None}


class _Llama(_Plain):
    rope__scaling__type: Literal["none", "linear", "yarn"] = "none"
    rope__scaling__factor: PositiveFloat | None = None
    rope__scaling__original_context_length: int | None = None
    rope__scaling__yarn_truncate: bool | None = None
    rope__scaling__yarn_attn_factor: PositiveFloat | None = None
    rope__scaling__yarn_beta_fast: PositiveFloat | None = None
    rope__scaling__yarn_beta_slow: PositiveFloat | None = None

    def config(self, reader: GgufReader) -> dict[str, Any]:
        head_dim, theta = self.head_dim, self.rope__freq_base or 10000.0
        if self.rope__dimension_count not in (None, head_dim) or self.attention__sliding_window:
            raise SparkportError(
                f"{reader.where} has a partial rotary or a sliding window, unlike its architecture. {FIX}"
            )
        stretch = {
            "rope_type": self.rope__scaling__type.replace("none", "default"),
            "factor": self.rope__scaling__factor,
            "original_max_position_embeddings": self.rope__scaling__original_context_length,
            "truncate": self.rope__scaling__yarn_truncate,
            "attention_factor": self.rope__scaling__yarn_attn_factor,
            "beta_fast": self.rope__scaling__yarn_beta_fast,
            "beta_slow": self.rope__scaling__yarn_beta_slow,
        }
        rope = {"rope_theta": theta} | {key: value for key, value in stretch.items() if value is not None}
        if ROPE_DIVISORS in reader.entries:
            tensor = reader.decoded(ROPE_DIVISORS)
            fits = tensor.shape == (head_dim // 2,) and head_dim % 2 == 0 and head_dim > 2
            scaling = _llama3_scaling(tensor.read(range(head_dim // 2)).astype(np.float64), theta) if fits else None
            if scaling is None or self.rope__scaling__type != "none":
                raise SparkportError(
                    f"{reader.where} scales its rotary frequencies in a way other than Llama 3's. {FIX}"
                )
            rope |= scaling
        return super().config(reader) | {"hidden_act": "silu", "rope_parameters": rope}


class _SmolLM3(_Llama):
    attention__rope_pattern: list[bool] | None = None

    def config(self, reader: GgufReader) -> dict[str, Any]:
        pattern = self.attention__rope_pattern
        return super().config(reader) | {"no_rope_layers": list(map(int, pattern)) if pattern else None}


class _Phi3(_Plain, Unscaled):
    rope__scaling__original_context_length: int
    rope__scaling__attn_factor: PositiveFloat | None = None

    def config(self, reader: GgufReader) -> dict[str, Any]:
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": self.rope__freq_base or 10000.0}
        rope["partial_rotary_factor"] = self.share_of_head(self.rope__dimension_count or self.head_dim)
        for key, name in LONGROPE.items():
            if name in reader.entries:
                factors = (tensor := reader.decoded(name)).read(range(tensor.shape[0])).tolist()
                rope |= {"rope_type": "longrope", key: factors, "attention_factor": self.rope__scaling__attn_factor}
        return super().config(reader) | {
            "rope_parameters": rope,
            "original_max_position_embeddings": self.rope__scaling__original_context_length,
            "sliding_window": self.attention__sliding_window or None,
        }


class _Qwen3Moe(_Llama):
    expert_count: Width
    expert_used_count: Width
    expert_feed_forward_length: Width

    def config(self, reader: GgufReader) -> dict[str, Any]:
        return super().config(reader) | {
            "num_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
            "moe_intermediate_size": self.expert_feed_forward_length,
            "norm_topk_prob": True,  # the file does not say; llama.cpp and every published model renormalise
        }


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
    "smollm3": _SmolLM3,
    "phi3": _Phi3,
    "qwen3moe": _Qwen3Moe,
    "granite": _Granite,
    "granitemoe": _GraniteMoe,
    "qwen35": Qwen35,
    "lfm2": Lfm2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}


@np.errstate(all="ignore")
def _llama3_scaling(divisors: np.ndarray, theta: float) -> dict[str, Any] | None:
    """Recover Llama 3's rotary scaling from the divisors of the frequencies, which are all that the file keeps.

    Llama 3 blends from frequency / factor to frequency along a line in the rotations over the original context.
    """
    factor = float(divisors.max())
    if (divisors == 1).all():
        return {}
    rotations = _LLAMA3_CONTEXT / (2 * np.pi) * theta ** -(np.arange(len(divisors)) / len(divisors))
    blend = (factor / divisors - 1) / (factor - 1)
    slopes = np.diff(blend) / np.diff(rotations)
    steepest = slopes.argmax()  # a step that crosses an end of the line is flatter than the line
    low = rotations[steepest] - blend[steepest] / slopes[steepest]
    low, high = (float(f"{end:.6g}") for end in (low, low + 1 / slopes[steepest]))
    line = np.clip((rotations - low) / (high - low), 0, 1)
    if not (0 < low < high and np.allclose(factor / (1 + line * (factor - 1)), divisors, rtol=1e-4)):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
    }
