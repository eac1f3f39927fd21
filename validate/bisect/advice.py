"""A fault in plain words, and what to try."""

import numpy as np

from sparkport.export.mixers.attend import ROW_MULTIPLE, query_rows
from sparkport.runtime.bundle.encoding import Array
from sparkport.validate.bisect.findings import StageRow
from sparkport.validate.bisect.measure import snr
from sparkport.validate.stages.graph_rung import GraphRung
from sparkport.validate.stages.trace import kind_of

_NAMES = {
    "embedding": "the tokens' embedding",
    "attn_norm": "the norm before attention",
    "q_proj": "the query projection",
    "k_proj": "the key projection",
    "v_proj": "the value projection",
    "q_rope": "the rotary embedding of the queries",
    "k_rope": "the rotary embedding of the keys",
    "k_cache": "the keys as the cache stores them",
    "v_cache": "the values as the cache stores them",
    "scores": "the product of queries and keys",
    "attn_probs": "the mask and the softmax",
    "attn_out": "the product of probabilities and values",
    "attn_gate": "the attention gate",
    "o_proj": "the output projection",
    "conv_in": "the convolution's input, whose last rows are its state",
    "conv": "the convolution over the last tokens",
    "delta_k": "the keys that go into the recurrent state",
    "delta_decay": "the logarithm of the recurrent state's decay",
    "delta_update": "what each token adds to the recurrent state",
    "delta_out": "what the queries read from the recurrent state",
    "attn_residual": "the residual stream after attention",
    "mlp_norm": "the norm before the MLP",
    "mlp_act": "the MLP's activation",
    "mlp_product": "the product of the MLP's two branches",
    "down_proj": "the MLP's last projection",
    "router": "the router's logits",
    "routing": "the choice of experts and their weights",
    "expert_product": "the experts' products",
    "experts_out": "the experts' weighted sum",
    "hidden": "the residual stream after the MLP",
    "logits": "the head",
}
_CHECKS = {
    "embedding": "Check the embedding table with `sparkport gate`.",
    "rope": "Check theta, the rotated dimensions and the positions from which cos and sin are made.",
    "norm": "Check the norm's weight and epsilon.",
    "cache": "Check that K and V go to their own outputs; with an 8-bit cache, try --kv-bits 16.",
    "scores": "Check that K and V are not swapped in the cache, and that each entry is in its position's slot.",
    "probs": "Check the mask: the window's length, and which slots count as filled.",
    "out": "Check that the V cache holds values, each in its position's slot.",
    "conv": "Check the order of the taps, and that the state holds the last real tokens' inputs.",
    "decay": "Check A_log and dt_bias.",
    "update": "Check that the state and its pending rows come in at their own ports.",
    "routing": "Other experts are chosen where the router's logits are far from a tie. Check their number and order.",
    "act": "Check the activation function; try --gelu exact.",
    "proj": "Check that this is the right weight; if it has 4 bits, give it `bits = 8` in a recipe.",
    "logits": "Check the head's weight; if it has 4 bits, give `head` `bits = 8` in a recipe.",
}
_LITTLE_RANGE = 1 / 256
_COARSE_SCORES = 0.05
"""Scores in such steps alone bring the probabilities down to about 35 dB."""

WHOLE_LAYER = "Each stage is right alone, so the compiler goes wrong where it fuses them. Try another QNN version."
WHOLE_SLICE = (
    "Each layer is right alone, so suspect the context binary. Run `sparkport compile` again, "
    "or try another QNN version."
)


def describe(row: StageRow) -> str:
    name = f"{row.stage}, {_NAMES[kind_of(row.stage)]}," if kind_of(row.stage) in _NAMES else row.stage
    if row.own_db is None:
        return f"{name} is not finite in the {row.graph} graph."
    return (
        f"{name} comes out at {row.own_db:.1f} dB in the {row.graph} graph even on the right inputs; "
        f"a healthy one has {row.limit_db:g} dB or more."
    )


def advise_on_backend(row: StageRow, rung: GraphRung, layer: int) -> str:
    """Return advice for two runs of the same graph that differ, where only the back end can be at fault."""
    bundle, stages = rung.bundle, rung.codec(layer).stages
    stage = stages[row.stage]
    attends = stage.by_key or any(stages[name].by_key for name in stage.reads)
    rows = attends and query_rows(bundle.spec.sizes(layer), bundle.keys[row.graph].tokens)
    if rows % ROW_MULTIPLE and not bundle.settings.pad_rows:
        return "The 8 Gen 1 gets attention wrong unless query rows come in eights. Build again with --with pad_rows."
    if row.own_db is None:
        return "The NPU computes floats in 16 bits, which overflow. Build with --recipe w8a16."
    weights = [part.quantised_weights.get(f"{row.stage}.weight") for part in rung.bundle.manifest.slices]
    if any(weight and weight.bits == 4 for weight in weights):
        return f'4-bit sums can overflow on the NPU. Give stages = "{row.stage}" `bits = 8` in a recipe.'
    return "The graph is the same on both sides, so the back end is at fault. Try another --soc or QNN version."


def advise_on_scores(row: StageRow, rung: GraphRung, layer: int) -> str | None:
    """Return advice if huge attention scores make the steps too coarse for all the heads that share their range."""
    scores = rung.codec(layer).part.encodings.get(stage := f"layer{layer}.scores")
    if kind_of(row.stage) != "attn_probs" or scores is None or scores.scale < _COARSE_SCORES:
        return None
    return (
        f"Its scores have a range of ±{scores.range[1]:,.0f}, so their steps of {scores.scale:.2g} are too coarse. "
        f'Give stages = "{stage}" less `headroom` in a recipe. If that does not help, check the mask.'
    )


def advise_on_graph(row: StageRow, expected: Array, found: Array) -> str:
    if row.own_db is None:
        return "If the recipe is fp16, it overflows here. Build with --recipe w8a16."
    if row.clipped and row.range_used:
        return (
            f"It clips {row.clipped:.2%} of its values, which need {row.range_used:.3g} times its range. "
            f'Calibrate on text like this prompt, or give stages = "{row.stage}" more `headroom` in a recipe.'
        )
    if row.range_used is not None and row.range_used < _LITTLE_RANGE:
        return (
            f"Its values use {row.range_used:.2g} of its range, so its steps are too coarse. "
            "Lower its `headroom` in the recipe, and keep the methods rotate and first_token on."
        )
    gain = float(np.vdot(expected, found) / max(float(np.vdot(expected, expected)), 1e-30))
    if abs(gain) > 1e-6 and snr(expected, found / gain) >= max(row.limit_db, row.own_db + 6):
        return f"Its values are {gain:.3g} times what they should be. Check the scales of its weight and its encoding."
    return _CHECKS.get(kind_of(row.stage).rpartition("_")[2], "Check this stage's op and its encoding.")
