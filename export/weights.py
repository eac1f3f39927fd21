"""A model's weights as the float graph takes them: matrices [in, out], and constant factors folded in."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Protocol

import ml_dtypes
import numpy as np
import onnx_ir as ir

from sparkport.export.experts import expert_groups
from sparkport.export.graph import describe, head_pieces
from sparkport.export.mixers.gated_delta import decay_rate
from sparkport.export.ops import Form
from sparkport.models.architectures.places import EMBEDDING
from sparkport.models.checkpoint import Checkpoint
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import Provenance, Settings
from sparkport.runtime.bundle.side import SIDE_WEIGHTS, side_inputs
from sparkport.runtime.bundle.signature import DECAY_SCALE
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.tokenizer import Tokenizer

SIDE_TABLE = "side_table.weight"
_BLOCK_VALUES = 1 << 24
_EXPERTS = re.compile(r"layer(\d+)\.(expert_gate|expert_up|experts_out)(?:\.(\d+))?\.weight")
_TAP = re.compile(r"(layer\d+\.conv)\.(\d+)\.weight")


class Weights(Protocol):
    spec: Spec
    source: Provenance

    @property
    def tokenizer(self) -> Tokenizer | None: ...
    def tensor(self, name: str) -> Array: ...
    def embed(self, tokens: Sequence[int]) -> Array: ...
    def embedding_blocks(self, name: str = EMBEDDING) -> Iterator[Array]:
        """Yield a table in the source's own type, some rows at a time."""

    def side_inputs(self, tokens: Sequence[int]) -> Array: ...

    def layer(self, layer: int) -> Tensors:
        return {name: self.tensor(name) for name in layer_names(self.spec, layer)}


def layer_names(spec: Spec, layer: int) -> list[str]:
    """Return a layer's weights in the graph, where experts are joined in groups and a convolution's taps are apart."""
    names = [
        name for name in spec.layer_shapes(layer) if not _EXPERTS.fullmatch(name.replace("expert_down", "experts_out"))
    ]
    regrouped = describe(spec, layer, Form()).weights if spec.sizes(layer).experts or spec.recurrent(layer) else ()
    names = [name for name in names if not name.endswith(".conv.weight")]
    return names + [name for name in regrouped if _EXPERTS.fullmatch(name) or _TAP.fullmatch(name)]


def head_names(spec: Spec) -> list[str]:
    return ["final_norm.weight", *head_pieces(spec)]


def tensor_names(spec: Spec, settings: Settings) -> list[str]:
    """Return the names of the checkpoint's tensors that a bundle with these settings is made from."""
    names = [name for layer in settings.layer_range for name in spec.layer_shapes(layer)]
    return names + list(spec.head_shapes()) * settings.head + [EMBEDDING, *spec.side_shapes()] * settings.whole(spec)


def query_scale(spec: Spec, layer: int) -> np.float32:
    return np.float32(spec.score_scale or spec.sizes(layer).head_dim ** -0.5)


def folded_bases(spec: Spec, layer: int) -> dict[str, Basis]:
    """Return the scales that the float graph has already: the queries', and in some models the branches'."""
    stages = describe(spec, layer, Form())
    scales = {stage.name: query_scale(spec, layer) for stage in stages.space("queries")}
    if spec.branch_scale != 1:
        scales |= {stage.name: np.float32(spec.branch_scale) for stage in stages.values() if stage.added_to}
    if spec.delta and spec.kinds[layer] == "delta":
        scales[f"layer{layer}.delta_decay"] = np.float32(DECAY_SCALE)
        scales[f"layer{layer}.delta_out"] = np.float32(spec.delta.key_dim**0.5)
    return {name: Basis(scale=np.array([scale])) for name, scale in scales.items()}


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
        self._factors = cache(self._layer_factors)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self._checkpoint.tokenizer()

    def tensor(self, name: str) -> Array:
        spec, layer = self.spec, re.match(r"layer(\d+)\.", name)
        if tap := _TAP.fullmatch(name):
            values = self._checkpoint.transposed(f"{tap[1]}.weight")[int(tap[2])]
            return values.reshape(-1, 1, spec.delta.conv_head) if spec.delta and spec.delta.conv_head else values
        if name.endswith(".decay_rate.weight"):
            return decay_rate(self._checkpoint.weight(name))
        if rows := head_pieces(spec).get(name):
            tensor, factor = self._checkpoint.transposed("head.weight", rows), spec.logit_scale
        else:
            experts = _EXPERTS.fullmatch(name)
            tensor = self._experts(*experts.groups()) if experts else self._checkpoint.transposed(name)
            factor = self._factors(int(layer[1])).get(name, 1.0) if layer else 1.0
        if spec.norm_offset and name.endswith("norm.weight"):
            tensor += 1
        if factor != 1:
            tensor *= np.float32(factor)
        return tensor

    def embed(self, tokens: Sequence[int]) -> Array:
        return self._checkpoint.embed(tokens) * np.float32(self.spec.embedding_scale)

    def embedding_blocks(self, name: str = EMBEDDING) -> Iterator[Array]:
        rows = max(1, _BLOCK_VALUES // self._checkpoint.places[name].shape[1])
        for start in range(0, self.spec.vocab, rows):
            yield self._checkpoint.raw(name, slice(start, min(start + rows, self.spec.vocab)))

    def side_inputs(self, tokens: Sequence[int]) -> Array:
        return side_inputs(
            self.spec, self._checkpoint.embed(tokens, SIDE_TABLE), self.embed(tokens), self._side_weights
        )

    @cached_property
    def _side_weights(self) -> Tensors:
        return {name: self.tensor(name) for name in SIDE_WEIGHTS}

    def _layer_factors(self, layer: int) -> dict[str, float]:
        """Return the factors to fold into a layer's weights.

        The scores' scale goes into the first stage of the queries, since a norm would undo it any earlier.
        """
        spec, stages = self.spec, describe(self.spec, layer, Form())
        scaled = [(stage, float(query_scale(spec, layer))) for stage in stages.space("queries")[:1]]
        scaled += [(stage, spec.branch_scale) for stage in stages.values() if stage.added_to]
        factors = {weight.name: factor for stage, factor in scaled for weight in stage.weights}
        return factors | {f"layer{layer}.router_norm.weight": spec.hidden**-0.5}

    def _experts(self, layer: str, stage: str, number: str | None) -> Array:
        routed, hidden = self.spec.sizes(int(layer)).experts, self.spec.hidden
        assert routed is not None
        group = expert_groups(routed)[int(number or 0)]
        if stage != "experts_out":
            rows = slice(group.start * routed.width, group.stop * routed.width)
            return self._checkpoint.transposed(f"layer{layer}.{stage}.weight", rows)
        downs = (slice(expert * hidden, (expert + 1) * hidden) for expert in group)
        return np.concatenate([self._checkpoint.transposed(f"layer{layer}.expert_down.weight", rows) for rows in downs])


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
        if name in SIDE_WEIGHTS:
            return self._bundle.side_weights[name]
        stored = self._tensors[name]
        assert isinstance(stored, ir.ExternalTensor)
        values = np.fromfile(stored.path, np.float32, stored.size, offset=stored.offset or 0)
        return values.reshape(stored.shape.numpy())

    def embed(self, tokens: Sequence[int]) -> Array:
        return self._bundle.embed(tokens)

    def embedding_blocks(self, name: str = EMBEDDING) -> Iterator[Array]:
        record = self._bundle.manifest.embedding if name == EMBEDDING else self._bundle.manifest.side_table
        assert record is not None
        yield np.memmap(
            self._bundle.path(record.file), ml_dtypes.bfloat16 if record.dtype == "bfloat16" else record.dtype, "r"
        )

    def side_inputs(self, tokens: Sequence[int]) -> Array:
        return self._bundle.side_inputs(tokens)
