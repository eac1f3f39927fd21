"""What an adapter's file does to each parameter of its base."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from sparkport.models.adapter.config import MERGE_IT, LoraConfig
from sparkport.models.files import Files
from sparkport.models.formats.names import bare, outside_the_text_model
from sparkport.models.formats.reader import FLOATS, Shape, Tensor
from sparkport.models.formats.safetensors import read_header
from sparkport.runtime.errors import SparkportError

_WEIGHTS = "adapter_model.safetensors"
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.(?:token_adapter|base_layer|modules_to_save))*"
    r"\.(?P<part>lora_\w+|trainable_tokens_delta|[^.]+)(?:(?<=lora_[AB])\.weight)?"
)


@dataclass(frozen=True)
class LowRank:
    """Adds scale × b @ a, or for an embedding its transpose."""

    a: Tensor
    b: Tensor
    scale: float
    transposed: bool

    @property
    def shape(self) -> Shape:
        return (self.b.shape[0], self.a.shape[1])[:: -1 if self.transposed else 1]

    def delta(self, rows: range) -> np.ndarray:
        left, right = (_whole(self.a).T, _whole(self.b).T) if self.transposed else (_whole(self.b), _whole(self.a))
        return left[rows.start : rows.stop] @ right * np.float32(self.scale)


@dataclass(frozen=True)
class Change:
    module: str
    saved: Tensor | None = None
    """Takes the place of the base's."""
    products: tuple[LowRank, ...] = ()
    tokens: list[int] = field(default_factory=list)
    token_rows: Tensor | None = None

    def joined(self, other: "Change") -> "Change":
        """Both at once, as on a tied table."""
        both = replace(other, saved=other.saved or self.saved, products=self.products + other.products)
        return both if other.token_rows else replace(both, tokens=self.tokens, token_rows=self.token_rows)

    def fault(self, shape: Shape) -> str | None:
        if wrong := next((product.shape for product in self.products if product.shape != shape), None):
            return f"changes a matrix of {list(wrong)}, and the base's is {list(shape)}"
        if self.token_rows and (
            self.token_rows.shape != (len(self.tokens), *shape[1:]) or max(self.tokens) >= shape[0]
        ):
            return f"has rows for tokens that the base's table of {list(shape)} does not have"
        return None

    def on(self, base: Tensor) -> Tensor:
        """In float32, as peft merges into a float32 model: 16 bits would round much of a small change away."""
        if not self.products and not self.token_rows:
            return base

        @np.errstate(all="ignore")  # the checkpoint refuses what is not finite
        def read(rows: range) -> np.ndarray:
            values = base.read(rows).astype(np.float32)
            for row, token in enumerate(self.tokens):
                if self.token_rows and token in rows:
                    values[token - rows.start] = _whole(self.token_rows)[row]
            for product in self.products:
                values += product.delta(rows)
            return values

        def ingredients(rows: range) -> str:
            parts = [self.token_rows, *(part for product in self.products for part in (product.a, product.b))]
            digests = [part.digest(range(part.shape[0])) for part in parts if part]
            return f"{base.digest(rows)} {digests} {[product.scale for product in self.products]} {self.tokens}"

        return Tensor(base.shape, np.dtype(np.float32), read, ingredients)


def read_changes(files: Files, config: LoraConfig) -> dict[str, Change]:
    """By the bare name of the parameter."""
    path = files.find(_WEIGHTS)
    if path is None:
        pickled = "adapter_model.bin" in files.names()
        why = ", only a pickle, which can run code and is never opened" * pickled
        raise SparkportError(f"{files.location} has no {_WEIGHTS}{why}. Save the adapter again with peft.")
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in read_header(path).items():
        if not (key := _KEY.fullmatch(name)) or tensor.dtype not in FLOATS:
            raise SparkportError(f"{path} has a tensor, {name}, that is no part of a plain LoRA. {MERGE_IT}")
        if ".original_module." not in name and not outside_the_text_model(name):
            modules.setdefault(key["module"], {})[key["part"]] = tensor
    changes = {}
    for module, parts in modules.items():
        products = _products(module, parts, config, files.location)
        rows = parts.pop("trainable_tokens_delta", None)
        if products or rows:
            tokens = config.trained_tokens(module) if rows else []
            changes[bare(f"{module}.weight")] = Change(module, parts.pop("weight", None), products, tokens, rows)
        changes |= {bare(f"{module}.{part}"): Change(module, tensor) for part, tensor in parts.items()}
    if not changes:
        raise SparkportError(f"{path} changes nothing in a text model. Check that the adapter was saved whole.")
    return changes


def _products(module: str, parts: dict[str, Tensor], config: LoraConfig, where: str) -> tuple[LowRank, ...]:
    """Takes them out of `parts`."""
    prefix = "lora_embedding" if "lora_embedding_A" in parts else "lora"
    a, b, rank = parts.pop(f"{prefix}_A", None), parts.pop(f"{prefix}_B", None), config.rank(module)
    if not a and not b:
        return ()
    if not a or not b or len(a.shape) != 2 or a.shape[0] != rank or b.shape[1:] != (rank,):
        raise SparkportError(
            f"{where} does not have two factors of rank {rank} for {module}, as its config says. Save it again."
        )
    return (LowRank(a, b, config.scale(module), transposed=prefix != "lora"),)


@lru_cache(16)
def _whole(tensor: Tensor) -> np.ndarray:
    return tensor.read(range(tensor.shape[0])).astype(np.float32)
