"""Run any range of a transformers decoder's layers, with only the weights that it needs in memory."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import DynamicCache

from sparkport.models.architectures.places import EMBEDDING, HEAD
from sparkport.models.aux_inputs import AuxInputs
from sparkport.models.checkpoint import Checkpoint
from sparkport.models.modeling.loading import StreamedHead, load, parameter, replaced, to_tensor, weightless
from sparkport.runtime.bundle.spec import Shapes

RESIDENT_BYTES = 2 << 30
CHUNK_TOKENS = 512

_SIDE_TABLE = "side_table.weight"


class LayerCache(DynamicCache):
    """A cache that keeps every position, and leaves the window to the mask.

    It counts the positions itself, since layer 0 may never run.
    """

    seen = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.seen + query_length, 0

    def keys_and_values(self, layer: int) -> tuple[np.ndarray, np.ndarray]:
        held: Any = self.layers[layer]
        return held.keys[0].numpy(), held.values[0].numpy()


class LazyModel:
    """The model's own forward does all the maths, and layers that are not wanted pass their input on.

    `modules` maps common names to the model's modules.
    """

    def __init__(self, checkpoint: Checkpoint, build: Callable[[], nn.Module], modules: dict[str, str]) -> None:
        self.model = weightless(build)
        self.body = self.model.base_model
        self.modules = modules
        self.checkpoint = checkpoint
        spec = checkpoint.spec
        sizes = sum(math.prod(shape) for layer in range(spec.layers) for shape in spec.layer_shapes(layer).values())
        self._resident = 4 * (sizes + spec.vocab * spec.hidden) <= RESIDENT_BYTES
        self._loaded: set[int] = set()
        self._running, self._entering = range(0), torch.empty(0)
        self._owners = {owner for layer in range(spec.layers) if (owner := spec.sizes(layer).kv_from) is not None}
        self._has_head = False
        name, self._no_norm = modules["final_norm"].removeprefix("model."), nn.Identity()
        self._final_norm = getattr(self.body, name)
        setattr(self.body, name, self._no_norm)
        for index, layer in enumerate(self.body.layers):
            layer.forward = partial(self._forward_layer, index, layer.forward)
        if spec.side:  # the side inputs are made once, by `side_inputs`, and not again for each layer
            self.body.get_per_layer_inputs = lambda *_: None
            self.body.project_per_layer_inputs = lambda _, side: side
        has_new_name = "cache" in inspect.signature(self.body.forward).parameters
        self._cache_keyword = "cache" if has_new_name else "past_key_values"

    def new_cache(self) -> LayerCache:
        """Return an empty cache. Only a recurrent model's gets the config, which would also cut a window short."""
        return LayerCache(config=self.model.config if self.checkpoint.spec.hybrid else None)

    def embed(self, ids: Sequence[int]) -> np.ndarray:
        """Return the input of the first layer, [T, E]."""
        # As a batch of single tokens, so that no mask of T by T is made.
        rows = self._look_up(EMBEDDING, ids)[:, None]
        return self._forward(self.body, range(0), rows).last_hidden_state[:, 0].numpy()

    def side_inputs(self, ids: Sequence[int]) -> np.ndarray:
        spec = self.checkpoint.spec
        if self.body.per_layer_model_projection.weight.is_meta:
            self._load({name: shape for name, shape in spec.side_shapes().items() if name != _SIDE_TABLE})
        rows = self._look_up(_SIDE_TABLE, ids).reshape(len(ids), spec.layers, -1)
        return type(self.body).project_per_layer_inputs(self.body, torch.from_numpy(self.embed(ids)), rows).numpy()

    def run(
        self, layers: range, hidden: np.ndarray, aux: AuxInputs, cache: LayerCache | None = None, *, whole: bool = False
    ) -> np.ndarray:
        """Continue the sequence in `cache`, or start one. Unless `whole`, in chunks, which bounds masks and scores."""
        self.checkpoint.spec.check_context(len(hidden) + (0 if cache is None else cache.seen))
        cache = self.new_cache() if cache is None else cache
        output, step = np.empty(hidden.shape, np.float32), len(hidden) if whole else CHUNK_TOKENS
        for start in range(0, len(hidden), step):
            chunk = slice(start, min(start + step, len(hidden)))
            self._entering = to_tensor(hidden[chunk])[None]
            result = self._forward(self.body, layers, self._entering, cache, **self._aux_keywords(aux, chunk))
            output[chunk] = result.last_hidden_state[0].numpy()
            cache.seen += chunk.stop - start
        aux.shared |= {owner: cache.keys_and_values(owner) for owner in self._owners if owner in layers}
        return output

    def head(self, hidden: np.ndarray) -> np.ndarray:
        return self.project(self.final_norm(hidden))

    def final_norm(self, hidden: np.ndarray) -> np.ndarray:
        if self._final_norm.weight.is_meta:
            self._final_norm.weight = parameter(self.checkpoint.weight("final_norm.weight"))
        return self._call(self._final_norm, to_tensor(hidden)).numpy()

    def project(self, normed: np.ndarray) -> np.ndarray:
        """Return the logits.

        The whole model runs on one blank token, with `normed` in place of its last norm's output.
        """
        if not self._has_head:
            self._load_head()
            self._has_head = True
        with self._no_norm.register_forward_hook(lambda *_: to_tensor(normed)[None]):
            return self._forward(self.model, range(0), torch.zeros(1, 1, normed.shape[1])).logits[0].numpy()

    def module(self, index: int, name: str) -> nn.Module:
        return self.body.layers[index].get_submodule(self.modules[name])

    def _aux_keywords(self, aux: AuxInputs, chunk: slice) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        if aux.side is not None:
            keywords["per_layer_inputs"] = to_tensor(aux.side[chunk])[None]
        if self._owners:
            keywords["shared_kv_states"] = {
                self.body.config.layer_types[owner]: tuple(torch.from_numpy(x)[None, :, : chunk.stop] for x in pair)
                for owner, pair in aux.shared.items()
            }
        return keywords

    def _look_up(self, table: str, ids: Sequence[int]) -> torch.Tensor:
        """Look tokens up through the model's own embedding module, which holds only their rows meanwhile."""
        module = self.model.get_submodule(self.modules[table.removesuffix(".weight")])
        rows = parameter(self.checkpoint.embed(ids, table))
        with replaced(module, "weight", rows), replaced(module, "padding_idx", None):
            return self._call(module, torch.arange(len(ids)))

    def _forward(
        self, module: Any, layers: range, x: torch.Tensor, cache: LayerCache | None = None, **more: Any
    ) -> Any:
        self._running = layers
        return self._call(module, inputs_embeds=x, use_cache=cache is not None, **{self._cache_keyword: cache}, **more)

    @torch.no_grad()
    def _call(self, module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return module(*arguments, **keywords)

    def _forward_layer(self, index: int, forward: Callable, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        if index not in self._running:
            return hidden_states
        if index not in self._loaded:
            while self._loaded and not self._resident:
                self.body.layers[self._loaded.pop()].to("meta")
            self._load(self.checkpoint.spec.layer_shapes(index))
            self._loaded.add(index)
        # A model may scale what it takes for embeddings, so the first layer is handed its input directly.
        return forward(self._entering if index == self._running.start else hidden_states, *args, **kwargs)

    def _load_head(self) -> None:
        if self._resident:
            self._load({HEAD: self.checkpoint.places[HEAD].shape})
        else:
            self.model.lm_head = StreamedHead(self.checkpoint)

    def _load(self, shapes: Shapes) -> None:
        load(self.model, self.modules, self.checkpoint, shapes)
