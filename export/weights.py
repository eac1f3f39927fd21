"""A model's weights as the float graph takes them: matrices [in, out], and 1/√D folded into the queries."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import ml_dtypes
import numpy as np
import onnx_ir as ir

from export.graph import head_pieces
from models.checkpoint import Checkpoint
from runtime.basis import Basis
from runtime.bundle import Bundle
from runtime.encoding import Array, Tensors
from runtime.errors import SparkportError
from runtime.manifest import Settings, Source
from runtime.spec import Spec
from runtime.vocabulary import Vocabulary

_EMBEDDING_ROWS = 8192


class Weights(Protocol):
    spec: Spec
    source: Source

    @property
    def vocabulary(self) -> Vocabulary | None: ...
    def tensor(self, name: str) -> Array: ...
    def embed(self, tokens: Sequence[int]) -> Array: ...
    def embedding_blocks(self) -> Iterator[Array]:
        """The table in the source's own type, some rows at a time."""

    def layer(self, layer: int) -> Tensors:
        return {name: self.tensor(name) for name in self.spec.layer_shapes(layer)}


def head_names(spec: Spec) -> list[str]:
    return ["final_norm.weight", *head_pieces(spec)]


def tensor_names(spec: Spec, settings: Settings) -> list[str]:
    """The checkpoint's tensors that a bundle of these settings is made from."""
    names = [name for layer in settings.layer_range for name in spec.layer_shapes(layer)]
    return names + list(spec.head_shapes()) * settings.head + ["embedding.weight"] * settings.whole(spec)


def query_bases(spec: Spec, layer: int) -> dict[str, Basis]:
    scaled = Basis(scale=np.array([spec.head_dim**-0.5], np.float32))
    return {f"layer{layer}.{stage}": scaled for stage in (_query_stage(spec), "q_rope")}


class CheckpointWeights(Weights):
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self._checkpoint, self.spec = checkpoint, checkpoint.spec
        names = tensor_names(self.spec, settings)
        self.source = Source(
            name=checkpoint.name,
            sha256=checkpoint.fingerprint(names),
            random=checkpoint.random,
            quantised=checkpoint.quantised,
            **checkpoint.origin.model_dump(),
        )

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return self._checkpoint.vocabulary()

    def tensor(self, name: str) -> Array:
        if rows := head_pieces(self.spec).get(name):
            return self._checkpoint.transposed("head.weight", rows)
        tensor = self._checkpoint.transposed(name)
        if f".{_query_stage(self.spec)}." in name:
            tensor *= np.float32(self.spec.head_dim**-0.5)
        return tensor

    def embed(self, tokens: Sequence[int]) -> Array:
        return self._checkpoint.embed(tokens)

    def embedding_blocks(self) -> Iterator[Array]:
        for start in range(0, self.spec.vocab, _EMBEDDING_ROWS):
            yield self._checkpoint.stored(
                "embedding.weight", slice(start, min(start + _EMBEDDING_ROWS, self.spec.vocab))
            )


class BundleWeights(Weights):
    """The weights that an fp32 bundle holds, so that it can be calibrated without its source."""

    def __init__(self, bundle: Bundle) -> None:
        if bundle.settings.recipe != "fp32":
            raise SparkportError(
                f"{bundle.folder} is a {bundle.settings.recipe} bundle already. "
                "Start from one that `sparkport export` wrote."
            )
        self._bundle, self.spec, self.source = bundle, bundle.spec, bundle.manifest.source
        graphs = [ir.load(bundle.graph(part, "decode").path).graph for part in bundle.manifest.slices]
        self._tensors = {name: value.const_value for graph in graphs for name, value in graph.initializers.items()}

    @property
    def vocabulary(self) -> Vocabulary | None:
        return self._bundle.vocabulary

    def tensor(self, name: str) -> Array:
        stored = self._tensors[name]
        assert isinstance(stored, ir.ExternalTensor)
        values = np.fromfile(stored.path, np.float32, stored.size, offset=stored.offset or 0)
        return values.reshape(stored.shape.numpy())

    def embed(self, tokens: Sequence[int]) -> Array:
        return self._bundle.embed(tokens)

    def embedding_blocks(self) -> Iterator[Array]:
        table = self._bundle.embedding
        yield table.view(ml_dtypes.bfloat16) if table.dtype == np.uint16 else table


def _query_stage(spec: Spec) -> str:
    """Where 1/√D can be folded: a norm would undo it any earlier."""
    return "q_norm" if spec.qk_norm else "q_proj"
