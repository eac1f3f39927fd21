"""A Hugging Face config from a GGUF file's metadata."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field, PositiveFloat

from sparkport.models.architectures.base import FIX, Keys
from sparkport.models.formats.gguf.reader import ROPE_DIVISORS, GgufReader
from sparkport.runtime.bundle.spec import Width
from sparkport.runtime.errors import SparkportError

_LLAMA3_CONTEXT = 8192


class _Metadata(Keys):
    """The keys under the architecture's prefix. One that is not here may change the maths, and is refused."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("__", "."))

    block_count: int
    embedding_length: Width
    feed_forward_length: int
    attention__head_count: Width
    attention__head_count_kv: Width | None = None
    attention__key_length: Width | None = None
    attention__value_length: Width | None = None
    attention__layer_norm_rms_epsilon: float
    attention__sliding_window: int | None = None
    attention__sliding_window_pattern: list[bool] | None = None
    attention__causal: Literal[True] = True
    rope__freq_base: PositiveFloat | None = None
    rope__freq_base_swa: PositiveFloat | None = None
    rope__dimension_count: Width | None = None
    rope__dimension_count_swa: Width | None = None
    rope__scaling__type: Literal["none"] = "none"
    rope__scaling__factor: Annotated[float, Field(ge=1, le=1)] = 1
    expert_count: Literal[0] = 0
    expert_used_count: Literal[0] = 0
    context_length: int | None = None
    vocab_size: int | None = None


def read_config(reader: GgufReader) -> dict[str, Any]:
    model_type = reader.family.model_type
    prefix = f"{model_type}."
    own = {key.removeprefix(prefix): value for key, value in reader.metadata.items() if key.startswith(prefix)}
    keys = _Metadata.parse(own, f"The metadata of {reader.where}", FIX)
    if "token_embd.weight" not in reader.entries:
        raise SparkportError(f"{reader.where} has no token_embd.weight, so it holds no model. Pass the whole model.")
    head_dim = keys.attention__key_length or keys.embedding_length // keys.attention__head_count
    if keys.attention__value_length not in (None, head_dim) or not head_dim:
        raise SparkportError(f"{reader.where} has keys and values of different or no length. {FIX}")
    config = {
        "model_type": model_type,
        "hidden_size": keys.embedding_length,
        "intermediate_size": keys.feed_forward_length,
        "num_hidden_layers": keys.block_count,
        "num_attention_heads": keys.attention__head_count,
        "num_key_value_heads": keys.attention__head_count_kv or keys.attention__head_count,
        "head_dim": head_dim,
        "vocab_size": reader.entries["token_embd.weight"].shape[0],
        "rms_norm_eps": keys.attention__layer_norm_rms_epsilon,
        "max_position_embeddings": keys.context_length,
        "tie_word_embeddings": "output.weight" not in reader.entries,
        "bos_token_id": reader.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": reader.metadata.get("tokenizer.ggml.eos_token_id"),
    }
    return config | (_spark if model_type == "spark2_5" else _llama)(reader, keys, head_dim)


def _spark(reader: GgufReader, keys: _Metadata, head_dim: int) -> dict[str, Any]:
    if ROPE_DIVISORS in reader.entries or keys.attention__sliding_window_pattern is None:
        raise SparkportError(f"{reader.where} has {ROPE_DIVISORS}, or no sliding_window_pattern. {FIX}")

    def rope(theta: float | None, dims: int | None) -> dict[str, Any]:
        factor = dims / head_dim if dims else None
        if factor and int(head_dim * factor) != dims:
            factor = math.nextafter(factor, math.inf)
        return {"rope_theta": theta, "partial_rotary_factor": factor}

    pattern = keys.attention__sliding_window_pattern
    return {
        # llama.cpp's converter accepts no other activation or gate, and so stores neither.
        "hidden_act": "gelu",
        "headwise_attn_output_gate": True,
        "gate_attn_act_mode": "sigmoid",
        "sliding_window": keys.attention__sliding_window,
        "layer_types": ["sliding_attention" if sliding else "full_attention" for sliding in pattern],
        "rope_parameters": {
            "full_attention": rope(keys.rope__freq_base, keys.rope__dimension_count),
            "sliding_attention": rope(keys.rope__freq_base_swa, keys.rope__dimension_count_swa),
        },
    }


def _llama(reader: GgufReader, keys: _Metadata, head_dim: int) -> dict[str, Any]:
    if keys.rope__dimension_count not in (None, head_dim) or keys.attention__sliding_window:
        raise SparkportError(f"{reader.where} has a partial rotary or a sliding window, unlike its architecture. {FIX}")
    theta = keys.rope__freq_base or 10000.0
    rope = {"rope_type": "default", "rope_theta": theta}
    if ROPE_DIVISORS in reader.entries:
        tensor = reader.decoded(ROPE_DIVISORS)
        fits = tensor.shape == (head_dim // 2,) and head_dim % 2 == 0 and head_dim > 2
        scaling = _llama3_scaling(tensor.read(range(head_dim // 2)).astype(np.float64), theta) if fits else None
        if scaling is None:
            raise SparkportError(f"{reader.where} scales its rotary frequencies in a way other than Llama 3's. {FIX}")
        rope |= scaling
    return {"hidden_act": "silu", "rope_parameters": rope}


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
