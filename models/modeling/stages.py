"""Take a layer's intermediate tensors from the transformers modules while they run."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from sparkport.models.modeling.lazy_model import LazyModel

_TAPPED = "sparkport_tapped"
_BY_HEAD = ("q_norm", "k_norm", "attn_gated")
_ORDER = """
    attn_norm q_proj k_proj v_proj q_norm k_norm q_rope k_rope scores attn_probs attn_out g_proj attn_gate attn_gated
    o_proj attn_residual mlp_norm gate_proj up_proj mlp_act mlp_product down_proj hidden
"""


class _Taps(ExitStack):
    """Hooks that last as long as the `with` block."""

    def __init__(self, bf16: bool) -> None:
        super().__init__()
        self.bf16 = bf16
        self.seen: dict[str, np.ndarray] = {}

    def take(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if self.bf16:
            tensor.copy_(tensor.bfloat16())  # in place, so that the residual path sees the rounding too
        self.seen[name] = tensor[0].numpy().copy()
        return tensor

    def before(self, module: nn.Module, name: str) -> None:
        self.enter_context(module.register_forward_pre_hook(lambda _, inputs: self.take(name, inputs[0])))

    def after(self, module: nn.Module, name: str) -> None:
        self.enter_context(module.register_forward_hook(lambda _, inputs, output: self.take(name, output)))

    def set(self, owner: Any, attribute: str, value: Any) -> None:
        self.callback(setattr, owner, attribute, getattr(owner, attribute, None))
        setattr(owner, attribute, value)


def _tapped_attention(module: nn.Module, q: Any, k: Any, v: Any, mask: Any, scaling: float, **_: Any) -> tuple:
    take = module.taps.take
    q, k = take("q_rope", q), take("k_rope", k)
    k, v = (part.repeat_interleave(module.num_key_value_groups, dim=1) for part in (k, v))
    scores = take("scores", q @ k.transpose(2, 3) * scaling)
    probs = take("attn_probs", torch.softmax(scores if mask is None else scores + mask, dim=-1))
    return take("attn_out", probs @ v).transpose(1, 2).contiguous(), probs


AttentionInterface.register(_TAPPED, _tapped_attention)
AttentionMaskInterface.register(_TAPPED, eager_mask)


def layer_stages(model: LazyModel, index: int, hidden: np.ndarray, bf16: bool) -> dict[str, np.ndarray]:
    spec, layer = model.checkpoint.spec, model.body.layers[index]
    with _Taps(bf16) as taps:
        taps.set(model.model.config, "_attn_implementation", _TAPPED)
        taps.set(layer.self_attn, "taps", taps)
        for name in {name.split(".")[1] for name in spec.layer_shapes(index)}:
            taps.after(model.module(index, name), name)
        if spec.attn_gate:
            taps.after(layer.self_attn.gate_fn, "attn_gate")
            taps.before(model.module(index, "o_proj"), "attn_gated")
        taps.before(model.module(index, "mlp_norm"), "attn_residual")
        taps.after(layer.mlp.act_fn, "mlp_act")
        taps.before(model.module(index, "down_proj"), "mlp_product")
        taps.after(layer, "hidden")
        model.run(range(index, index + 1), hidden)
    for name in taps.seen.keys() & _BY_HEAD:
        taps.seen[name] = taps.seen[name].reshape(len(hidden), -1, spec.sizes(index).head_dim).transpose(1, 0, 2).copy()
    return {name: taps.seen[name] for name in _ORDER.split() if name in taps.seen}


def head_stages(model: LazyModel, hidden: np.ndarray, bf16: bool) -> dict[str, np.ndarray]:
    taps = _Taps(bf16)
    taps.take("final_norm", torch.from_numpy(model.final_norm(hidden))[None])
    logits = model.project(taps.seen["final_norm"]) if bf16 else model.head(hidden)
    taps.take("logits", torch.from_numpy(logits)[None])
    return taps.seen


def matmul_inputs(model: LazyModel, index: int, hidden: np.ndarray) -> dict[str, np.ndarray]:
    with _Taps(bf16=False) as taps:
        for name in ("q_proj", "o_proj", "gate_proj", "down_proj"):
            taps.before(model.module(index, name), name)
        output = model.run(range(index, index + 1), hidden)
    return taps.seen | {"hidden": output}
