"""The keys that llama.cpp's converter writes for every architecture."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PositiveFloat

from sparkport.models.architectures.base import FIX, Keys, Layers
from sparkport.models.formats.gguf.reader import GgufReader
from sparkport.runtime.bundle.spec import Width
from sparkport.runtime.errors import SparkportError

_OTHER_TOWERS = ("vision.", "audio.", "mm.")


class Metadata(Keys):
    """The keys under the architecture's prefix. One that is not here may change the maths, and is refused."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("__", "."))

    block_count: Layers
    embedding_length: Width
    attention__head_count: Width
    attention__key_length: Width | None = None
    attention__value_length: Width | None = None
    attention__layer_norm_rms_epsilon: float
    attention__causal: Literal[True] = True
    rope__freq_base: PositiveFloat | None = None
    rope__dimension_count: Width | None = None
    context_length: int | None = None
    vocab_size: int | None = None

    @classmethod
    def read(cls, reader: GgufReader) -> Self:
        prefix = f"{reader.architecture}."
        own = {key.removeprefix(prefix): value for key, value in reader.metadata.items() if key.startswith(prefix)}
        own = {key: value for key, value in own.items() if not key.startswith(_OTHER_TOWERS)}
        keys = cls.parse(cls.translated(own, reader), f"The metadata of {reader.where}", FIX)
        if "token_embd.weight" not in reader.entries:
            raise SparkportError(
                f"{reader.where} has no token_embd.weight, so it holds no model. Pass the whole model."
            )
        if keys.attention__value_length not in (None, keys.head_dim) or not keys.head_dim:
            raise SparkportError(f"{reader.where} does not give keys and values the same head size. {FIX}")
        return keys

    @classmethod
    def translated(cls, keys: dict[str, Any], reader: GgufReader) -> dict[str, Any]:
        """Return the keys as llama.cpp's converter would write them, where another tool has its own way."""
        return keys

    @property
    def head_dim(self) -> int:
        return self.attention__key_length or self.embedding_length // self.attention__head_count

    def share_of_head(self, dims: int) -> float:
        """Return the `partial_rotary_factor` from which transformers gets `dims` dimensions."""
        factor = dims / self.head_dim
        return factor if int(self.head_dim * factor) == dims else math.nextafter(factor, math.inf)

    def config(self, reader: GgufReader) -> dict[str, Any]:
        return {
            "model_type": reader.family.model_type,
            "hidden_size": self.embedding_length,
            "num_hidden_layers": self.block_count,
            "num_attention_heads": self.attention__head_count,
            "head_dim": self.head_dim,
            "vocab_size": reader.entries["token_embd.weight"].shape[0],
            "rms_norm_eps": self.attention__layer_norm_rms_epsilon,
            "tie_word_embeddings": "output.weight" not in reader.entries,
            "bos_token_id": reader.metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": reader.metadata.get("tokenizer.ggml.eos_token_id"),
        } | ({"max_position_embeddings": self.context_length} if self.context_length else {})


class Uniform(Metadata):
    """The keys of a model whose layers all have the same sizes."""

    feed_forward_length: int
    attention__head_count_kv: Width | None = None

    def config(self, reader: GgufReader) -> dict[str, Any]:
        kv_heads = self.attention__head_count_kv or self.attention__head_count
        return super().config(reader) | {"intermediate_size": self.feed_forward_length, "num_key_value_heads": kv_heads}


class Unscaled(Metadata):
    rope__scaling__type: Literal["none"] = "none"
    rope__scaling__factor: Annotated[float, Field(ge=1, le=1)] = 1
