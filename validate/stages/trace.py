"""A layer's stages over a run of positions, in the checkpoint's basis and the reference's layouts.

Positions are always the last axis but one: [positions, width], or [heads, positions, size]. Scores and
probabilities have one key for each position from 0, and a score that the model does not look at is 0.
"""

import numpy as np

from runtime.encoding import Array
from runtime.spec import Spec

Trace = dict[str, Array]

BY_KEY = ("scores", "attn_probs")
_BY_QUERY_HEAD = ("q_norm", "q_rope", "q_scaled", "q_mixed", *BY_KEY, "attn_out", "attn_gated")
_BY_KV_HEAD = ("k_norm", "k_rope", "k_centred", "k_scaled", "k_mixed", "k_cache", "v_cache")
# A graph has these stages only to change a basis or an encoding.
_COPIES = {
    "q_rope": ("q_scaled", "q_mixed"),
    "k_rope": ("k_centred", "k_scaled", "k_mixed", "k_cache"),
    "mlp_product": ("mlp_mixed",),
}


def kind_of(stage: str) -> str:
    """`q_rope` for `layer3.q_rope`."""
    return stage.rpartition(".")[2]


def layout(spec: Spec, stage: str, positions: int) -> tuple[int, ...]:
    if kind_of(stage) in _BY_QUERY_HEAD:
        return spec.heads, positions, -1
    return (spec.kv_heads, positions, -1) if kind_of(stage) in _BY_KV_HEAD else (positions, -1)


def last_rows(trace: Trace, count: int) -> Trace:
    return {stage: values[..., -count:, :] for stage, values in trace.items()}


def with_copies(spec: Spec, layer: int, trace: Trace) -> Trace:
    """Add the stages that only some graphs have, where the trace lacks them."""
    if layer == spec.layers:
        return trace
    values = trace[f"layer{layer}.v_proj"]
    copies = {f"layer{layer}.{copy}": trace[f"layer{layer}.{kind}"] for kind in _COPIES for copy in _COPIES[kind]}
    copies[f"layer{layer}.v_cache"] = values.reshape(len(values), spec.kv_heads, -1).transpose(1, 0, 2)
    return copies | trace


def seen_scores(spec: Spec, layer: int, scores: Array, start: int = 0) -> Array:
    """By the model's own rule and not the host's mask, which is among the things being checked."""
    keys = np.arange(scores.shape[-1])
    age = np.arange(start, start + scores.shape[-2])[:, None] - keys
    window = spec.window if spec.kinds[layer] == "sw" else None
    return np.where((age >= 0) & (age < (window or len(keys))), scores, np.float32(0))
