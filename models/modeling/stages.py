"""Take a layer's intermediate tensors from the transformers modules while they run."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from sparkport.models.architectures.places import BARE, fused_rows
from sparkport.models.aux_inputs import AuxInputs
from sparkport.models.modeling.lazy_model import LazyModel
from sparkport.models.modeling.loading import replaced
from sparkport.models.modeling.recurrent import conv_stages, delta_stages

_TAPPED = "sparkport_tapped"
_ORDER = """
    attn_norm q_proj k_proj v_proj q_norm k_norm v_norm q_rope k_rope scores attn_probs attn_out g_proj attn_gate
    attn_gated o_proj in_proj conv_in z_proj beta_proj decay_proj conv conv_act conv_gated delta_q delta_k delta_decay
    delta_beta delta_update delta_out delta_normed z_act delta_gated out_proj
    attn_post_norm attn_residual mlp_norm gate_proj up_proj mlp_act mlp_product down_proj
    dense_post_norm router_norm router routing experts_norm expert_gate expert_up expert_act expert_product experts_out
    experts_post_norm mlp_merged mlp_post_norm mlp_residual side_gate side_act side_product side_up side_norm
    side_residual hidden
"""
_HEAD_NORMS = ("q_norm", "k_norm", "v_norm")
_MIXER_ENDS = {"delta": ("conv_in", "out_proj"), "conv": ("in_proj", "out_proj")}


class _Taps(ExitStack):
    """Hooks that last as long as the `with` block."""

    def __init__(self, bf16: bool) -> None:
        super().__init__()
        self.bf16 = bf16
        self.seen: dict[str, np.ndarray] = {}

    def take(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if self.bf16:
            tensor.copy_(tensor.bfloat16())  # in place, so that the residual path sees the rounding too
        batched = tensor.ndim > 2  # routers and experts take plain rows
        self.seen[name] = (tensor[0] if batched else tensor).numpy().copy()
        return tensor

    def watch(self, module: nn.Module, look: Callable[[tuple, Any], object]) -> None:
        """Call `look` with the module's inputs and its output whenever it runs."""

        def hook(_: nn.Module, inputs: tuple, output: Any) -> None:
            look(inputs, output)

        self.enter_context(module.register_forward_hook(hook))

    def before(self, module: nn.Module, name: str) -> None:
        self.enter_context(module.register_forward_pre_hook(lambda _, x: (self.take(name, x[0]), *x[1:])))

    def after(self, module: nn.Module, name: str, columns: slice = slice(None)) -> None:
        self.watch(module, lambda _, out: self.take(name, (out[0] if isinstance(out, tuple) else out)[..., columns]))


def _tapped_attention(module: nn.Module, q: Any, k: Any, v: Any, mask: Any, scaling: float, **_: Any) -> tuple:
    take = module.taps.take
    q, k = take("q_rope", q), take("k_rope", k)
    k, v = (part.repeat_interleave(module.num_key_value_groups, dim=1) for part in (k, v))
    scores = take("scores", q @ k.transpose(2, 3) * scaling)
    probs = take("attn_probs", torch.softmax(scores if mask is None else scores + mask, dim=-1))
    return take("attn_out", probs @ v).transpose(1, 2).contiguous(), probs


AttentionInterface.register(_TAPPED, _tapped_attention)
AttentionMaskInterface.register(_TAPPED, eager_mask)


def layer_stages(model: LazyModel, index: int, hidden: np.ndarray, aux: AuxInputs, bf16: bool) -> dict[str, np.ndarray]:
    spec, layer = model.checkpoint.spec, model.body.layers[index]
    with _Taps(bf16) as taps:
        _tap_weighted_modules(taps, model, index)
        (_tap_recurrent if spec.recurrent(index) else _tap_attention)(taps, model, index)
        _tap_mlp(taps, model, index)
        taps.after(layer, "hidden")
        model.run(range(index, index + 1), hidden, aux, whole=True)
    seen = taps.seen
    if spec.recurrent(index):
        mixer = layer.get_submodule(model.modules["conv"].partition(".")[0])
        for name, values in delta_stages(mixer, spec.delta, seen) if spec.delta else conv_stages(mixer, seen):
            taps.take(name, values)
    elif spec.attn_gate or spec.gate_in_query:
        seen["attn_gated"] = seen["attn_gated"].reshape(len(hidden), spec.sizes(index).heads, -1).swapaxes(0, 1).copy()
    if spec.sizes(index).kv_from is not None:
        del seen["k_rope"]
    if spec.layer_scalar:  # no module sees the sum that it multiplies
        stream, branch = ("mlp_residual", "side_norm") if spec.side else ("attn_residual", "mlp_post_norm")
        taps.take("side_residual" if spec.side else "mlp_residual", torch.from_numpy(seen[stream] + seen[branch]))
    return {name: seen[name] for name in _ORDER.split() if name in seen}


def _tap_weighted_modules(taps: _Taps, model: LazyModel, index: int) -> None:
    """Record each module's output under its weight's name. A fused matrix gives several stages."""
    for parts in fused_rows(model.checkpoint.spec.layer_shapes(index), model.modules).values():
        for name, rows in parts.items():
            _, stage, parameter = name.split(".")
            if parameter == "weight" and stage not in (*_HEAD_NORMS, *BARE, "conv", "delta_normed"):
                taps.after(model.module(index, stage), stage, slice(rows.start, rows.stop))


def _tap_attention(taps: _Taps, model: LazyModel, index: int) -> None:
    def take_heads(name: str, inputs: tuple, output: torch.Tensor) -> None:
        heads_first = inputs[0].stride(1) < inputs[0].stride(
            2
        )  # some families norm after they transpose, and some before
        taps.take(name, output if heads_first else output.transpose(1, 2))

    attention = model.body.layers[index].self_attn
    taps.enter_context(replaced(model.model.config, "_attn_implementation", _TAPPED))
    taps.enter_context(replaced(attention, "taps", taps))
    for name in _HEAD_NORMS:
        if norm := getattr(attention, model.modules.get(name, name).rpartition(".")[2], None):
            taps.watch(norm, partial(take_heads, name))
    if model.checkpoint.spec.attn_gate:
        taps.after(attention.gate_fn, "attn_gate")
    if model.checkpoint.spec.attn_gate or model.checkpoint.spec.gate_in_query:
        taps.before(model.module(index, "o_proj"), "attn_gated")


def _tap_recurrent(taps: _Taps, model: LazyModel, index: int) -> None:
    def take_heads(inputs: tuple, _: Any) -> None:
        taps.take("delta_out", inputs[0].unflatten(0, (1, -1, heads)).transpose(1, 2))

    heads = delta.value_heads if (delta := model.checkpoint.spec.delta) else 0
    taps.before(model.module(index, "out_proj"), "delta_gated" if delta else "conv_gated")
    if delta:
        taps.watch(model.module(index, "delta_normed"), take_heads)


def _tap_mlp(taps: _Taps, model: LazyModel, index: int) -> None:
    spec, layer, module = model.checkpoint.spec, model.body.layers[index], partial(model.module, index)
    sizes = spec.sizes(index)
    taps.before(module("mlp_norm"), "attn_residual")
    if sizes.mlp:
        mlp = layer.get_submodule(model.modules["down_proj"].rpartition(".")[0])
        if activation := getattr(mlp, "act_fn", None) or getattr(mlp, "activation_fn", None):
            taps.after(activation, "mlp_act")
        taps.before(module("down_proj"), "mlp_product")
    if sizes.experts:
        experts = layer.get_submodule(model.modules["expert_down"].rpartition(".")[0])
        taps.watch(experts, partial(_take_experts, taps, experts))
        if sizes.experts.own_norms:
            taps.before(module("router"), "router_norm")
            taps.before(module("mlp_post_norm"), "mlp_merged")
    if spec.side:
        taps.before(module("side_gate"), "mlp_residual")
        taps.after(layer.act_fn, "side_act")
        taps.before(module("side_up"), "side_product")


def _take_experts(taps: _Taps, experts: Any, inputs: tuple, output: torch.Tensor) -> None:
    """Record the experts' stages. transformers runs an expert on its own tokens only, so each runs again on all."""
    x, chosen, weights = inputs
    taps.take("routing", torch.zeros(len(x), experts.num_experts).scatter(1, chosen, weights))
    both = nn.functional.linear(x, experts.gate_up_proj.flatten(0, 1)).unflatten(1, (experts.num_experts, 2, -1))
    gate, up = taps.take("expert_gate", both[:, :, 0].flatten(1)), taps.take("expert_up", both[:, :, 1].flatten(1))
    taps.take("expert_product", taps.take("expert_act", experts.act_fn(gate)) * up)
    taps.take("experts_out", output)


def head_stages(model: LazyModel, hidden: np.ndarray, bf16: bool) -> dict[str, np.ndarray]:
    taps = _Taps(bf16)
    taps.take("final_norm", torch.from_numpy(model.final_norm(hidden)))
    taps.take("logits", torch.from_numpy(model.project(taps.seen["final_norm"])))
    return taps.seen


def matmul_inputs(model: LazyModel, index: int, hidden: np.ndarray, aux: AuxInputs) -> dict[str, np.ndarray]:
    def keep(name: str, inputs: tuple, _: Any) -> None:
        chunks[name].append(inputs[0].flatten(0, -2).numpy())

    chunks: dict[str, list[np.ndarray]] = defaultdict(list)
    dense = model.checkpoint.spec.sizes(index).mlp
    mlp = {"gate_proj": "gate_proj", "down_proj": "down_proj"} if dense else {"gate_proj": "router"}
    ends = _MIXER_ENDS.get(model.checkpoint.spec.kinds[index], ("q_proj", "o_proj"))
    with _Taps(bf16=False) as taps:
        for name, reader in (dict(zip(("q_proj", "o_proj"), ends, strict=True)) | mlp).items():
            taps.watch(model.module(index, reader), partial(keep, name))
        output = model.run(range(index, index + 1), hidden, aux)
    return {name: np.concatenate(parts) for name, parts in chunks.items()} | {"hidden": output}
