"""Give a transformers model that was built without weights just those that it is about to use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.initialization import no_init_weights

from sparkport.models.architectures.places import HEAD, fused_rows
from sparkport.models.checkpoint import Checkpoint
from sparkport.runtime.bundle.spec import Shapes

_HEAD_BLOCK_ELEMENTS = 1 << 23


def weightless(build: Callable[[], nn.Module]) -> Any:
    """Build a model with its parameters on the meta device.

    Buffers, such as the rotary frequencies, keep their values.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with no_init_weights(), nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return build().eval()


def load(model: nn.Module, modules: dict[str, str], checkpoint: Checkpoint, shapes: Shapes) -> None:
    for path, parts in fused_rows(shapes, modules).items():
        owner, _, attribute = path.rpartition(".")
        module = model.get_submodule(owner)
        setattr(module, attribute, parameter(_fused(checkpoint, parts, getattr(module, attribute).shape)))


def _fused(checkpoint: Checkpoint, parts: dict[str, range], shape: tuple[int, ...]) -> np.ndarray:
    if len(parts) == 1:
        return checkpoint.weight(next(iter(parts))).reshape(shape)
    values = np.empty(shape, np.float32)
    # A stack of experts is filled an expert at a time, so that there is never a second copy of it.
    experts = values if values.ndim == 3 else values[None]
    for expert, target in enumerate(experts):
        for name, rows in parts.items():
            start, count = rows.start // len(experts), len(rows) // len(experts)
            target[start : start + count] = checkpoint.weight(name, slice(expert * count, (expert + 1) * count))
    return values


class StreamedHead(nn.Module):
    """The head's matrix, read a block of rows at a time."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.checkpoint = checkpoint

    def forward(self, normed: torch.Tensor) -> torch.Tensor:
        spec = self.checkpoint.spec
        logits = torch.empty((*normed.shape[:-1], spec.vocab))
        step = max(1, _HEAD_BLOCK_ELEMENTS // spec.hidden)
        for start in range(0, spec.vocab, step):
            block = torch.from_numpy(self.checkpoint.weight(HEAD, slice(start, start + step)))
            logits[..., start : start + step] = nn.functional.linear(normed, block)
        return logits


@contextmanager
def replaced(owner: Any, attribute: str, value: Any) -> Iterator[None]:
    before = getattr(owner, attribute, None)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Copy an array into a tensor, so that nothing the model does can reach the caller's array."""
    return torch.from_numpy(np.array(array, np.float32, order="C"))


def parameter(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(array), requires_grad=False)
