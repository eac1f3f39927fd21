"""A model's weights as the float graph takes them: matrices [in, out], and 1/√D folded into the queries."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import ml_dtypes
import numpy as np
import onnx_ir as ir

from sparkport.export.graph import describe, head_pieces
from sparkport.export.ops import Form
from sparkport.models.checkpoint import Checkpoint
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import Provenance, Settings
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.tokenizer import Tokenizer

_EMBEDDING_ROWS = 8192


class Weights(Protocol):
    spec: Spec
    source: Provenance

    @property
    def tokenizer(self) -> Tokenizer | None: ...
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


def query_scale(spec: Spec, layer: int) -> np.float32:
    return np.float32(spec.sizes(layer).head_dim ** -0.5)


def query_bases(spec: Spec, layer: int) -> dict[str, Basis]:
    scaled = Basis(scale=np.array([query_scale(spec, layer)]))
    return {stage.name: scaled for stage in describe(spec, layer, Form()).space("queries")}


class CheckpointWeights(Weights):
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self._checkpoint, self.spec = checkpoint, checkpoint.spec
        names = tensor_names(self.spec, settings)
        self.source = Provenance(
            name=checkpoint.name,
            sha256=checkpoint.fingerprint(names),
            random=checkpoint.random,
            quantised=checkpoint.quantised,
            **checkpoint.source.model_dump(exclude={"trust_remote_code"}),
        )

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self._checkpoint.tokenizer()

    def tensor(self, name: str) -> Array:
        if rows := head_pieces(self.spec).get(name):
            return self._checkpoint.transposed("head.weight", rows)
        tensor = self._checkpoint.transposed(name)
        if name in self._query_scales:
            tensor *= self._query_scales[name]
        return tensor

    @cached_property
    def _query_scales(self) -> dict[str, np.float32]:
        """1/√D goes into the first stage of the queries: a norm would undo it any earlier."""
        firsts = [describe(self.spec, layer, Form()).space("queries")[0] for layer in range(self.spec.layers)]
        return {weight.name: query_scale(self.spec, i) for i, stage in enumerate(firsts) for weight in stage.weights}

    def embed(self, tokens: Sequence[int]) -> Array:
        return self._checkpoint.embed(tokens)

    def embedding_blocks(self) -> Iterator[Array]:
        for start in range(0, self.spec.vocab, _EMBEDDING_ROWS):
            yield self._checkpoint.raw("embedding.weight", slice(start, min(start + _EMBEDDING_ROWS, self.spec.vocab)))


class BundleWeights(Weights):
    """The weights that an fp32 bundle holds, so that it can be calibrated without its source."""

    def __init__(self, bundle: Bundle) -> None:
        if bundle.settings.recipe != "fp32":
            raise SparkportError(
                f"{bundle.folder} is a {bundle.settings.recipe} bundle already. "
                "Start from one that `sparkport export` wrote."
            )
        self._bundle, self.spec, self.source = bundle, bundle.spec, bundle.manifest.source
        graphs = [ir.load(bundle.graph(part, bundle.keys["decode"]).path).graph for part in bundle.manifest.slices]
        self._tensors = {name: value.const_value for graph in graphs for name, value in graph.initializers.items()}

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._bundle.tokenizer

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
