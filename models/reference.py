"""The fp32 transformers model that every export is compared with. It shares no maths with the exporter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from sparkport.models.architectures.base import has_own_code
from sparkport.models.architectures.places import EMBEDDING
from sparkport.models.aux_inputs import AuxInputs
from sparkport.models.checkpoint import Checkpoint
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import note, track

if TYPE_CHECKING:
    from sparkport.models.modeling.lazy_model import LazyModel

_ROWS = ("conv_in", "delta_k", "delta_update", "delta_decay")


@dataclass(frozen=True)
class LayerOutput:
    hidden: np.ndarray  # [T, E]
    keys: np.ndarray  # [K, T, D], after rotary; every position, also in a sliding layer
    values: np.ndarray  # [K, T, D]
    rows: dict[str, np.ndarray] = field(default_factory=dict)
    """A recurrent layer has no K and V. These are the values that its state is made from at each position, by stage."""


class Reference:
    """The fp32 model, run a layer at a time. Every `hidden` is one whole causal sequence [T, E] from position 0.

    Layers with side inputs or another layer's K and V need the sequence's `AuxInputs` too. Others ignore it.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        if not all(find_spec(package) for package in ("torch", "transformers")):
            raise SparkportError(
                "The fp32 reference needs torch and transformers. Install them with "
                "`pip install 'sparkport[reference]'`, or run this step on another machine."
            )
        self.checkpoint = checkpoint
        self._remote = checkpoint.source.trust_remote_code and has_own_code(checkpoint.config)
        if checkpoint.source.trust_remote_code and not self._remote:
            note(f"{checkpoint.name} has no modelling code of its own, so the built-in model is the reference.")

    def embed(self, ids: Sequence[int]) -> np.ndarray:
        """Return the input of the first layer: the tokens' rows, scaled as the model scales them."""
        return self._model.embed(ids)

    def side_inputs(self, ids: Sequence[int]) -> np.ndarray:
        """Return the side inputs [T, layers, side] of a model that has them."""
        return self._model.side_inputs(ids)

    def layer(
        self, index: int, hidden: Sequence[np.ndarray], aux_inputs: Sequence[AuxInputs] | None = None
    ) -> list[LayerOutput]:
        each_aux: Sequence[AuxInputs | None] = [None] * len(hidden) if aux_inputs is None else aux_inputs
        pairs = zip(hidden, each_aux, strict=True)
        return [self._layer(index, sequence, self._filled(index, aux)) for sequence, aux in pairs]

    def head(self, hidden: np.ndarray) -> np.ndarray:
        """Apply the final norm and the head, from [N, E] to [N, vocab]."""
        return self._model.head(hidden)

    def hidden(
        self, sequences: Sequence[Sequence[int]], stop: int | None = None, aux_inputs: Sequence[AuxInputs] | None = None
    ) -> list[np.ndarray]:
        """Return the input of layer `stop`, by default the last layer's output.

        Pass `aux_inputs` to go on from there.
        """
        spec = self.checkpoint.spec
        layers = range(spec.layers if stop is None else stop)
        spec.check_context(max(map(len, sequences), default=0))
        self._require(layers, EMBEDDING, *spec.side_shapes())
        aux_inputs = aux_inputs or [AuxInputs(ids) for ids in sequences]
        states = [self.embed(ids) for ids in sequences]
        for index in track(layers, "Reference layers"):
            for i, aux in enumerate(aux_inputs):
                states[i] = self._model.run(range(index, index + 1), states[i], self._filled(index, aux))
        return states

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        self._require(range(0), *self.checkpoint.spec.head_shapes())
        return self.head(self.hidden([ids])[0])

    def generate(self, ids: Sequence[int], max_tokens: int, stop: Collection[int]) -> list[int]:
        """Return the greedy continuation, with the token that stopped it."""
        spec, cache = self.checkpoint.spec, self._model.new_cache()
        layers = range(spec.layers)
        self._require(layers, EMBEDDING, *spec.side_shapes(), *spec.head_shapes())
        tokens: list[int] = []
        for _ in range(max_tokens):
            new = tokens[-1:] or ids
            hidden = self._model.run(layers, self.embed(new), self._filled(0, AuxInputs(new)), cache)
            tokens.append(int(self.head(hidden[-1:]).argmax()))
            if tokens[-1] in stop:
                break
        return tokens

    def stages(
        self, index: int, hidden: np.ndarray, aux: AuxInputs | None = None, *, bf16: bool = False
    ) -> dict[str, np.ndarray]:
        """Return every stage of a layer, in order. With `bf16`, each is rounded before the next uses it."""
        from sparkport.models.modeling.stages import layer_stages

        aux = self._filled(index, aux)
        stages = layer_stages(self._built_in, index, hidden, aux, bf16)
        if self._remote and not bf16:
            # A checkpoint's code has no taps between its modules, so ours stands in where it gives the same result.
            own = self._model.run(range(index, index + 1), hidden, aux)
            if not np.linalg.norm(stages["hidden"] - own) <= 1e-4 * np.linalg.norm(own):
                raise SparkportError(
                    f"The code of {self.checkpoint.name} computes layer {index} differently from the architecture "
                    "that sparkport implements, so its stages cannot be compared. Leave out --trust-remote-code."
                )
        return stages

    def head_stages(self, hidden: np.ndarray, *, bf16: bool = False) -> dict[str, np.ndarray]:
        from sparkport.models.modeling.stages import head_stages

        return head_stages(self._model, hidden, bf16)

    def matmul_inputs(self, index: int, hidden: np.ndarray, aux: AuxInputs | None = None) -> dict[str, np.ndarray]:
        """Return the inputs [T, width] of q_proj, o_proj, gate_proj and down_proj, and the layer's output as `hidden`.

        In a layer with experts alone, gate_proj's is theirs, and down_proj has none.
        """
        from sparkport.models.modeling.stages import matmul_inputs

        return matmul_inputs(self._model, index, hidden, self._filled(index, aux))

    def _layer(self, index: int, hidden: np.ndarray, aux: AuxInputs) -> LayerOutput:
        if self.checkpoint.spec.recurrent(index):
            stages, nothing = self.stages(index, hidden, aux), np.empty((0, len(hidden), 0), np.float32)
            rows = {f"layer{index}.{name}": stages[name] for name in _ROWS if name in stages}
            return LayerOutput(stages["hidden"], nothing, nothing, rows)
        cache, owner = self._model.new_cache(), self.checkpoint.spec.sizes(index).kv_from
        output = self._model.run(range(index, index + 1), hidden, aux, cache)
        return LayerOutput(output, *(cache.keys_and_values(index) if owner is None else aux.shared[owner]))

    def _filled(self, index: int, aux: AuxInputs | None) -> AuxInputs:
        """Fill `aux` with what this layer needs.

        K and V that no earlier call left in it are computed from its tokens.
        """
        spec = self.checkpoint.spec
        owner = spec.sizes(index).kv_from
        if aux is None:
            if spec.side or owner is not None:
                raise ValueError(f"layer {index} of {self.checkpoint.name} needs its sequence's AuxInputs")
            return AuxInputs(())
        if spec.side and aux.side is None:
            aux.side = self.side_inputs(aux.ids)
        if owner is not None and owner not in aux.shared:
            fresh = AuxInputs(aux.ids, aux.side)
            self.hidden([aux.ids], owner + 1, [fresh])
            aux.shared = fresh.shared | aux.shared
        return aux

    def _require(self, layers: range, *names: str) -> None:
        shapes = self.checkpoint.spec.layer_shapes
        self.checkpoint.require([*names, *(name for index in layers for name in shapes(index))])

    @cached_property
    def _built_in(self) -> "LazyModel":
        from sparkport.models.modeling.built_in import built_in_model

        return built_in_model(self.checkpoint)

    @cached_property
    def _model(self) -> "LazyModel":
        if not self._remote:
            return self._built_in
        from sparkport.models.modeling.remote import remote_model

        return remote_model(self.checkpoint)
