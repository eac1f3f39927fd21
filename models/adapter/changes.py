"""What an adapter's file does to each parameter of its base."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from sparkport.models.adapter.config import MERGE_IT, LoraConfig
from sparkport.models.files import Files
from sparkport.models.formats.names import bare, outside_the_text_model
from sparkport.models.formats.reader import FLOATS, Shape, Tensor, stacked
from sparkport.models.formats.safetensors import read_header
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import note

_WEIGHTS = "adapter_model.safetensors"
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.(?:token_adapter|base_layer|modules_to_save))*"
    r"\.(?P<part>lora_\w+|trainable_tokens_delta|[^.]+)(?:(?<=lora_[AB])\.weight)?"
)


@dataclass(frozen=True)
class LowRank:
    """A LoRA product, which adds scale × b @ a, or for an embedding its transpose."""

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
class StackedLowRank(LowRank):
    """A product for each expert of a stack. A stored tensor may hold only `rows` of each, from expert `first` on."""

    experts: int
    rows: range | None = None
    first: int = 0

    @property
    def shape(self) -> Shape:
        return (self.experts, *super().shape)

    def delta(self, rows: range) -> np.ndarray:
        held = self.rows or range(self.b.shape[0])
        experts, places = np.divmod(np.asarray(rows) + self.first * len(held), len(held))
        a, b = _whole(self.a).reshape(self.experts, -1, self.a.shape[1]), _whole(self.b)[held.start :]
        parts = [b[places[experts == expert], expert :: self.experts] @ a[expert] for expert in np.unique(experts)]
        return np.concatenate(parts) * np.float32(self.scale)


@dataclass(frozen=True)
class Change:
    module: str
    saved: Tensor | None = None
    """A tensor that replaces the base's."""
    products: tuple[LowRank, ...] = ()
    tokens: list[int] = field(default_factory=list)
    token_rows: Tensor | None = None

    def joined(self, other: "Change") -> "Change":
        """Return both changes as one, as a tied table needs."""
        both = replace(other, saved=other.saved or self.saved, products=self.products + other.products)
        return both if other.token_rows else replace(both, tokens=self.tokens, token_rows=self.token_rows)

    def of_experts(self, rows: range, first: int) -> "Change":
        """Return the change of a stack of experts for a tensor that holds these `rows` of each, from `first` on."""
        stacks = (product for product in self.products if isinstance(product, StackedLowRank))
        return replace(self, products=tuple(replace(product, rows=rows, first=first) for product in stacks))

    def fault(self, shape: Shape) -> str | None:
        if wrong := next((product.shape for product in self.products if product.shape != shape), None):
            return f"changes a matrix of {list(wrong)}, and the base's is {list(shape)}"
        if self.token_rows and (
            self.token_rows.shape != (len(self.tokens), *shape[1:]) or max(self.tokens) >= shape[0]
        ):
            return f"has rows for tokens that the base's table of {list(shape)} does not have"
        return None

    def on(self, base: Tensor) -> Tensor:
        """Apply the change in float32, as peft does to a float32 model: 16 bits would round much of it away."""
        if not self.products and not self.token_rows:
            return base
        if base.matrix:
            return stacked(base.shape, self.on(base.matrix))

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
    """Return the adapter's changes by the bare name of each parameter."""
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
            # Each LoRA on a parameter of a module wraps the one before, which becomes its base layer.
            wrapped = config.parameters(key["module"])[::-1][name.count(".base_layer") :]
            modules.setdefault(next(iter(wrapped), key["module"]), {})[key["part"]] = tensor
    changes, left_out = {}, []
    for module, parts in modules.items():
        if module in config.parameters(module.rpartition(".")[0]):
            changes[bare(module)] = Change(module, None, _products(module, parts, config, files.location))
            continue
        if any(part.startswith("lora_") for part in parts) and not config.targets(module):
            left_out.append(module)
            continue
        products = _products(module, parts, config, files.location)
        rows = parts.pop("trainable_tokens_delta", None)
        if products or rows:
            tokens = config.trained_tokens(module) if rows else []
            changes[bare(f"{module}.weight")] = Change(module, parts.pop("weight", None), products, tokens, rows)
        changes |= {bare(f"{module}.{part}"): Change(module, tensor) for part, tensor in parts.items()}
    if left_out:
        note(f"As in peft, modules that the adapter's config excludes are left out, such as {left_out[0]}.")
    if not changes:
        raise SparkportError(f"{path} changes nothing in a text model. Check that the adapter was saved whole.")
    return changes


def _products(module: str, parts: dict[str, Tensor], config: LoraConfig, where: str) -> tuple[LowRank, ...]:
    """Return the module's product, if it has one, and take its factors out of `parts`."""
    prefix = "lora_embedding" if "lora_embedding_A" in parts else "lora"
    a, b, rank = parts.pop(f"{prefix}_A", None), parts.pop(f"{prefix}_B", None), config.rank(module)
    if not a and not b:
        return ()
    stack = module.endswith((".experts.gate_up_proj", ".experts.down_proj"))
    count = max(1, a.shape[0] // rank) if a and a.shape and stack else 1
    if not a or not b or len(a.shape) != 2 or a.shape[0] != count * rank or b.shape[1:] != (count * rank,):
        raise SparkportError(
            f"{where} does not have two factors of rank {rank} for {module}, as its config says. Save it again."
        )
    if stack:
        return (StackedLowRank(a, b, config.scale(module), False, count),)
    return (LowRank(a, b, config.scale(module), transposed=prefix != "lora"),)


@lru_cache(16)
def _whole(tensor: Tensor) -> np.ndarray:
    return tensor.read(range(tensor.shape[0])).astype(np.float32)
