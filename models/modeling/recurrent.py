"""The inner stages of a recurrent layer, which transformers computes in functions that cannot be tapped.

They are computed here again from its own projections, a token at a time. The layer's output is still transformers'.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional

from sparkport.runtime.bundle.spec import Delta

_LEAST_LOG = -20.0


def conv_stages(mixer: Any, seen: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    before, _, x = torch.from_numpy(seen["in_proj"]).chunk(3, -1)
    yield "conv_in", before * x
    yield "conv", _convolved(mixer.conv, before * x)


def delta_stages(mixer: Any, sizes: Delta, seen: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the stages of a gated delta layer by name. Those with heads are [1, heads, tokens, size]."""
    x, z, b, a = (torch.from_numpy(seen[name]) for name in ("conv_in", "z_proj", "beta_proj", "decay_proj"))
    x = _convolved(mixer.conv1d, x)
    for name, values in (("conv", x), ("conv_act", functional.silu(x))):
        yield name, values.unflatten(1, (-1, sizes.conv_head)).transpose(0, 1)[None] if sizes.conv_head else values
    q, k, v = functional.silu(x).split(sizes.widths, -1)
    q, k = (part.unflatten(1, (sizes.key_heads, -1)).transpose(0, 1) for part in (q, k))
    q, k = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
    q, k = (part.repeat_interleave(sizes.value_heads // sizes.key_heads, 0) for part in (q, k))
    beta, logs = b.sigmoid(), (-mixer.A_log.exp() * functional.softplus(a + mixer.dt_bias)).clamp(min=_LEAST_LOG)
    update, state = v.unflatten(1, (sizes.value_heads, -1)).clone(), torch.zeros(len(k), sizes.key_dim, sizes.value_dim)
    for token, row in enumerate(update):
        state *= logs[token, :, None, None].exp()
        row[...] = beta[token, :, None] * (row - (k[:, token, None] @ state)[:, 0])
        state.baddbmm_(k[:, token, :, None], row[:, None])
    yield from (("delta_q", q[None]), ("delta_k", k[None]), ("delta_decay", logs.T[None, ..., None]))
    yield from (("delta_beta", beta), ("delta_update", update.transpose(0, 1)[None]), ("z_act", functional.silu(z)))
    out = torch.from_numpy(seen["delta_out"])
    yield "delta_normed", functional.rms_norm(out, out.shape[-1:], mixer.norm.weight, mixer.norm.variance_epsilon)[None]


def _convolved(conv: Any, x: torch.Tensor) -> torch.Tensor:
    return conv(x.T[None])[0, :, : len(x)].T
