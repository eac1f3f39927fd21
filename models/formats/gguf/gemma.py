"""The configs of Gemma 3 and Gemma 4, from a GGUF file's metadata."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from sparkport.models.architectures.base import FIX
from sparkport.models.formats.gguf.metadata import Uniform, Unscaled
from sparkport.models.formats.gguf.reader import ROPE_DIVISORS, GgufReader
from sparkport.runtime.bundle.spec import Width
from sparkport.runtime.errors import SparkportError

_LAYERS_OF_27B = 62
_LAYERS_FROM_4B = (34, 48, _LAYERS_OF_27B)
_OLLAMA_NAMES = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
_NEVER_TURNS = 1e29
_ByLayer = Width | Annotated[list[Width], Field(min_length=1)]


class Gemma3(Uniform):
    """Gemma 3's keys. The scores' scale and, as a rule, the layers' types are missing, and follow llama.cpp."""

    attention__sliding_window: PositiveInt | None = None
    attention__sliding_window_pattern: PositiveInt | list[bool] = 6
    rope__freq_base_swa: PositiveFloat = 1e4
    rope__scaling__type: Literal["none", "linear"] = "none"
    rope__scaling__factor: PositiveFloat = 1.0
    final_logit_softcapping: PositiveFloat | None = None

    @classmethod
    def translated(cls, keys: dict[str, Any], reader: GgufReader) -> dict[str, Any]:
        """Fill in what Ollama's files leave to its runtime, and drop their cap on the logits, which Gemma 3 lacks."""
        marks = (
            *(f"gemma3.{key}" for key in (*_OLLAMA_NAMES, "mm.tokens_per_image")),
            "tokenizer.ggml.add_padding_token",
        )
        if reader.metadata.keys().isdisjoint(marks):
            return keys
        known: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
        if keys.get("block_count") in _LAYERS_FROM_4B:
            known |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
        return known | {_OLLAMA_NAMES.get(key, key): keys[key] for key in keys.keys() - {"final_logit_softcapping"}}

    def config(self, reader: GgufReader) -> dict[str, Any]:
        if ROPE_DIVISORS in reader.entries or self.rope__dimension_count not in (None, self.head_dim):
            raise SparkportError(f"{reader.where} has {ROPE_DIVISORS} or a partial rotary, unlike Gemma 3. {FIX}")
        pattern = self.attention__sliding_window_pattern if self.attention__sliding_window else 1
        sliding = pattern if isinstance(pattern, list) else [(i + 1) % pattern > 0 for i in range(self.block_count)]
        full: dict[str, Any] = {"rope_type": "default", "rope_theta": self.rope__freq_base or 1e4}
        if self.rope__scaling__type == "linear":
            full |= {"rope_type": "linear", "factor": self.rope__scaling__factor}
        by_width = self.block_count == _LAYERS_OF_27B
        return super().config(reader) | {
            "query_pre_attn_scalar": self.embedding_length // self.attention__head_count if by_width else self.head_dim,
            "final_logit_softcapping": self.final_logit_softcapping,
            **_layers(sliding, self.attention__sliding_window or 4096, self.rope__freq_base_swa, full),
        }


class Gemma4(Unscaled):
    """Gemma 4's keys. Those without `_swa` describe its full layers."""

    feed_forward_length: _ByLayer
    attention__head_count_kv: _ByLayer
    attention__key_length_swa: Width
    attention__value_length_swa: Width
    attention__sliding_window: PositiveInt
    attention__sliding_window_pattern: list[bool]
    attention__shared_kv_layers: NonNegativeInt = 0
    embedding_length_per_layer_input: NonNegativeInt = 0
    rope__freq_base_swa: PositiveFloat = 1e4
    rope__dimension_count_swa: Width | None = None
    final_logit_softcapping: PositiveFloat | None = None
    expert_count: NonNegativeInt = 0
    expert_used_count: NonNegativeInt = 0
    expert_feed_forward_length: NonNegativeInt = 0

    def config(self, reader: GgufReader) -> dict[str, Any]:
        """Return the config.

        A size that varies by layer in another way than Gemma's shows later, in a tensor's shape.
        """
        sliding, config = self.attention__sliding_window_pattern, super().config(reader)
        if True not in sliding or False not in sliding:
            raise SparkportError(f"{reader.where} lacks sliding or full layers, unlike Gemma 4. {FIX}")
        first_sliding, first_full = sliding.index(True), sliding.index(False)
        mlp, kv_heads = self.feed_forward_length, self.attention__head_count_kv
        full = {"rope_type": "proportional", "rope_theta": self.rope__freq_base or 1e4}
        full["partial_rotary_factor"] = self._turning(reader)
        config |= _layers(sliding, self.attention__sliding_window, self.rope__freq_base_swa, full) | {
            "intermediate_size": _of_layer(mlp, 0),
            "use_double_wide_mlp": _of_layer(mlp, self.block_count - 1) != _of_layer(mlp, 0),
            "head_dim": self.attention__key_length_swa,
            "global_head_dim": self.head_dim,
            "num_key_value_heads": _of_layer(kv_heads, first_sliding),
            "num_global_key_value_heads": _of_layer(kv_heads, first_full),
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in reader.entries,
            "num_kv_shared_layers": self.attention__shared_kv_layers,
            "hidden_size_per_layer_input": self.embedding_length_per_layer_input,
            "vocab_size_per_layer_input": config["vocab_size"],
            "final_logit_softcapping": self.final_logit_softcapping,
        }
        if "blk.0.ffn_gate_inp.weight" in reader.entries:
            sizes = {"top_k_experts": self.expert_used_count, "moe_intermediate_size": self.expert_feed_forward_length}
            config |= {"enable_moe_block": True, "num_experts": self.expert_count, **sizes}
        return config

    def _turning(self, reader: GgufReader) -> float:
        """Return the share of a full layer's pairs that rotate. The file divides the others' frequencies by 1e30."""
        pairs, tensor = self.head_dim // 2, reader.decoded(ROPE_DIVISORS) if ROPE_DIVISORS in reader.entries else None
        whole = self.rope__dimension_count in (None, self.head_dim)
        if tensor and tensor.shape == (pairs,) and whole:
            divisors = tensor.read(range(pairs))
            turning = int((divisors == 1).sum())
            sliding_whole = self.rope__dimension_count_swa in (None, self.attention__key_length_swa)
            if turning and (divisors[turning:] > _NEVER_TURNS).all() and sliding_whole:
                return turning / pairs
        raise SparkportError(f"{reader.where} rotates its heads in a way other than Gemma 4's. {FIX}")


def _layers(sliding: list[bool], window: int, sliding_theta: float, full_rope: dict[str, Any]) -> dict[str, Any]:
    sliding_rope = {"rope_type": "default", "rope_theta": sliding_theta}
    return {
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
        "sliding_window": window,
        "rope_parameters": {"sliding_attention": sliding_rope, "full_attention": full_rope},
    }


def _of_layer(size: int | list[int], layer: int) -> int:
    return size if isinstance(size, int) else size[min(layer, len(size) - 1)]
