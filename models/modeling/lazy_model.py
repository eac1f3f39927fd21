"""Run any range of a transformers decoder's layers, with only the weights that it needs in memory."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import DynamicCache
from transformers.initialization import no_init_weights

from sparkport.models.architectures.base import parameter_name
from sparkport.models.checkpoint import Checkpoint

RESIDENT_BYTES = 2 << 30

_HEAD_BLOCK_ELEMENTS = 1 << 23


class LazyModel:
    """`modules` maps common names to the model's modules. The model's own forward makes the masks and angles."""

    def __init__(self, checkpoint: Checkpoint, build: Callable[[], nn.Module], modules: dict[str, str]) -> None:
        with no_init_weights(), nn.modules.module.register_module_parameter_registration_hook(_weightless):
            self.model = build().eval()
        self.body = self.model.base_model
        self.modules = modules
        self.checkpoint = checkpoint
        spec = checkpoint.spec
        layer_size = sum(map(math.prod, spec.layer_shapes(0).values()))
        self._resident = 4 * (spec.layers * layer_size + spec.vocab * spec.hidden) <= RESIDENT_BYTES
        self._loaded: set[int] = set()
        self._running = range(0)
        self._head: torch.Tensor | None = None
        self._final_norm = self.body.norm
        self.body.norm = nn.Identity()
        for index, layer in enumerate(self.body.layers):
            layer.forward = partial(self._forward_layer, index, layer.forward)
        has_new_name = "cache" in inspect.signature(self.body.forward).parameters
        self._cache_keyword = "cache" if has_new_name else "past_key_values"

    def new_cache(self) -> DynamicCache:
        """Made without a config, it keeps every position and leaves the window to the mask."""
        return DynamicCache()

    @torch.no_grad()
    def run(self, layers: range, hidden: np.ndarray, cache: DynamicCache | None = None) -> np.ndarray:
        self._running = layers
        caching = {"use_cache": cache is not None, self._cache_keyword: cache}
        output = self.body(inputs_embeds=to_tensor(hidden)[None], **caching)
        return output.last_hidden_state[0].numpy()

    def layer(self, index: int, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cache = self.new_cache()
        output = self.run(range(index, index + 1), hidden, cache)
        return output, cache.layers[index].keys[0].numpy(), cache.layers[index].values[0].numpy()

    def head(self, hidden: np.ndarray) -> np.ndarray:
        return self.project(self.final_norm(hidden))

    @torch.no_grad()
    def final_norm(self, hidden: np.ndarray) -> np.ndarray:
        if self._final_norm.weight.is_meta:
            self._final_norm.weight = _parameter(self.checkpoint.weight("final_norm.weight"))
        return self._final_norm(to_tensor(hidden)).numpy()

    def project(self, normed: np.ndarray) -> np.ndarray:
        spec, rows = self.checkpoint.spec, to_tensor(normed)
        if self._resident:
            if self._head is None:
                self._head = torch.from_numpy(self.checkpoint.weight("head.weight"))
            return nn.functional.linear(rows, self._head).numpy()
        logits = np.empty((len(rows), spec.vocab), np.float32)
        step = max(1, _HEAD_BLOCK_ELEMENTS // spec.hidden)
        for start in range(0, spec.vocab, step):
            block = torch.from_numpy(self.checkpoint.weight("head.weight", slice(start, start + step)))
            logits[:, start : start + step] = nn.functional.linear(rows, block).numpy()
        return logits

    def module(self, index: int, name: str) -> nn.Module:
        return self.body.layers[index].get_submodule(self.modules[name])

    def _forward_layer(self, index: int, forward: Callable, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        if index not in self._running:
            return hidden_states
        if index not in self._loaded:
            while self._loaded and not self._resident:
                self.body.layers[self._loaded.pop()].to("meta")
            self._load(self.checkpoint.spec.layer_shapes(index))
            self._loaded.add(index)
        return forward(hidden_states, *args, **kwargs)

    def _load(self, names: Iterable[str]) -> None:
        parts: dict[str, list[np.ndarray]] = {}
        for name in names:
            parts.setdefault(parameter_name(name, self.modules), []).append(self.checkpoint.weight(name))
        for path, arrays in parts.items():
            module, _, parameter = path.rpartition(".")
            fused = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
            setattr(self.model.get_submodule(module), parameter, _parameter(fused))

    @contextmanager
    def whole(self) -> Iterator[nn.Module]:
        """The model with its final norm back in place and no layer running."""
        self.final_norm(np.zeros((1, self.checkpoint.spec.hidden), np.float32))
        self._running, self.body.norm = range(0), self._final_norm
        try:
            yield self.model
        finally:
            self.body.norm = nn.Identity()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy, so that nothing the model does can reach the caller's array."""
    return torch.from_numpy(np.array(array, np.float32, order="C"))


def _parameter(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(array), requires_grad=False)


def _weightless(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    # Only parameters go to the meta device. Buffers, such as the rotary frequencies, keep their values.
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)
