"""Let a caller overrule which experts a mixture's routers choose. The model's own code still weighs them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

Choose = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A function from a router's logits [tokens, experts] and its own choice [tokens, chosen] to the experts to use."""


def watching_experts(look: Callable[[np.ndarray], None]) -> AbstractContextManager[Any]:
    """Show `look` each weighted sum of experts, [tokens, hidden], for as long as the block lasts."""

    def hook(module: torch.nn.Module, _: Any, output: Any) -> None:
        if getattr(getattr(module, "gate_up_proj", None), "ndim", 0) == 3:  # a stack of matrices, one an expert
            look(output.numpy())

    return torch.nn.modules.module.register_module_forward_hook(hook)


class Steered(TorchFunctionMode):
    """A mode in which `choose` decides every top-k. Only routers take one, of their logits or their softmax."""

    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self._choose = choose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        scores = args[0]
        is_softmax = scores.min() >= 0 and torch.allclose(scores.sum(-1), torch.ones(()))
        logits = scores.clamp(min=1e-37).log() if is_softmax else scores
        chosen = torch.from_numpy(self._choose(logits.numpy(), result.indices.numpy()))
        return scores.gather(-1, chosen), chosen
