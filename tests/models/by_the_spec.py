"""A model in plain numpy, from nothing but its spec and its weights' common names: what an exporter has to go on."""

import numpy as np
import torch

from sparkport.runtime.engine.rotary import rotary_tables


class Weights:
    def __init__(self, checkpoint, prefix=""):
        self.checkpoint, self.spec, self.prefix = checkpoint, checkpoint.spec, prefix

    def __getitem__(self, name):
        return self.checkpoint.weight(f"{self.prefix}{name}.weight")

    def project(self, x, name):
        bias = f"{self.prefix}{name}.bias"
        return x @ self[name].T + (self.checkpoint.weight(bias) if bias in self.checkpoint.places else 0)

    def norm(self, x, name=None):
        gain = 1 if name is None else self[name] + self.spec.norm_offset
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + self.spec.eps) * gain


def activate(name, x):
    function, _, approximate = name.partition("_")
    keywords = {"approximate": approximate} if approximate else {}
    return getattr(torch.nn.functional, function)(torch.tensor(x), **keywords).numpy()


def softmax(x):
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def side_inputs(checkpoint, ids):
    w, spec = Weights(checkpoint), checkpoint.spec
    shape = (len(ids), spec.layers, spec.side)
    projected = w.project(checkpoint.embed(ids) * spec.embedding_scale, "side_proj") / spec.hidden**0.5
    rows = checkpoint.embed(ids, "side_table.weight") * spec.side**0.5
    return (rows.reshape(shape) + w.norm(projected.reshape(shape), "side_proj_norm")) / 2**0.5


def head_stages(checkpoint, x):
    w, spec = Weights(checkpoint), checkpoint.spec
    normed = w.norm(x, "final_norm")
    logits = w.project(normed, "head") * spec.logit_scale
    return {
        "final_norm": normed,
        "logits": spec.logit_cap * np.tanh(logits / spec.logit_cap) if spec.logit_cap else logits,
    }


def layer_stages(checkpoint, layer, x, side, shared):
    """In order. The layer's K and V are left in `shared`."""
    w, spec, s = Weights(checkpoint, f"layer{layer}."), checkpoint.spec, {}
    branch = attention(w, s, layer, x, shared)
    if spec.post_norms:
        branch = s["attn_post_norm"] = w.norm(branch, "attn_post_norm")
    x = s["attn_residual"] = x + branch * spec.branch_scale
    branch = mlp(w, s, spec.sizes(layer), x)
    if spec.post_norms:
        branch = s["mlp_post_norm"] = w.norm(branch, "mlp_post_norm")
    x = x + branch * spec.branch_scale
    if spec.side or spec.layer_scalar:
        s["mlp_residual"] = x
    if spec.side:
        s["side_gate"] = w.project(x, "side_gate")
        s["side_act"] = activate(spec.activation, s["side_gate"])
        s["side_product"] = s["side_act"] * side[:, layer]
        s["side_up"] = w.project(s["side_product"], "side_up")
        s["side_norm"] = w.norm(s["side_up"], "side_norm")
        x = s["side_residual"] = x + s["side_norm"]
    return s | {"hidden": x * w["layer_scalar"] if spec.layer_scalar else x}


def attention(w, s, layer, x, shared):
    spec, sizes, kind = w.spec, w.spec.sizes(layer), w.spec.kinds[layer]
    s["attn_norm"] = w.norm(x, "attn_norm")
    heads = {}
    for part in "qkv" if sizes.kv_from is None else "q":
        if part == "v" and sizes.k_as_v:
            heads["v"] = heads["k"]
        else:
            s[f"{part}_proj"] = w.project(s["attn_norm"], f"{part}_proj")
            heads[part] = s[f"{part}_proj"].reshape(len(x), -1, sizes.head_dim).swapaxes(0, 1)
    for part in heads:
        if spec.v_norm if part == "v" else spec.qk_norm:
            heads[part] = s[f"{part}_norm"] = w.norm(heads[part], None if part == "v" else f"{part}_norm")
    for part in [part for part in heads if part != "v"]:
        s[f"{part}_rope"] = rotate(heads[part], spec.rope[kind]) if sizes.rotary else heads[part]
    shared[layer] = (s["k_rope"], heads["v"]) if sizes.kv_from is None else shared[sizes.kv_from]
    k, v = (part.repeat(sizes.group, 0) for part in shared[layer])
    s["scores"] = s["q_rope"] @ k.swapaxes(1, 2) * (spec.score_scale or sizes.head_dim**-0.5)
    back = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    visible = (back >= 0) & (back < (spec.window if kind == "sw" else len(x)))
    s["attn_probs"] = softmax(np.where(visible, s["scores"], -np.inf))
    out = s["attn_out"] = s["attn_probs"] @ v
    if spec.attn_gate:
        s["g_proj"] = w.project(s["attn_norm"], "g_proj")
        s["attn_gate"] = activate(spec.attn_gate, s["g_proj"])
        out = s["attn_gated"] = out * s["attn_gate"].T[..., None]
    s["o_proj"] = w.project(np.hstack(out), "o_proj")
    return s["o_proj"]


def rotate(x, rope):
    cos, sin = (table[0] for table in rotary_tables(rope, np.arange(x.shape[1])))
    first, second, kept = np.split(x, [rope.dims // 2, rope.dims], -1)
    return np.concatenate([x[..., : rope.dims] * cos + np.concatenate([-second, first], -1) * sin, kept], -1)


def mlp(w, s, sizes, x):
    normed = s["mlp_norm"] = w.norm(x, "mlp_norm")
    if sizes.mlp:
        s |= {name: w.project(normed, name) for name in ("gate_proj", "up_proj")}
        s["mlp_act"] = activate(w.spec.activation, s["gate_proj"])
        s["mlp_product"] = s["mlp_act"] * s["up_proj"]
        s["down_proj"] = w.project(s["mlp_product"], "down_proj")
    if not (experts := sizes.experts):
        return s["down_proj"]
    if experts.own_norms:
        s["dense_post_norm"] = w.norm(s["down_proj"], "dense_post_norm")
        s["router_norm"] = w.norm(x, "router_norm") / w.spec.hidden**0.5
    s["router"] = w.project(s.get("router_norm", normed), "router")
    weights = softmax(s["router"]) * (s["router"] >= np.sort(s["router"])[:, [-experts.chosen]])
    s["routing"] = weights / weights.sum(-1, keepdims=True) if experts.renormalised else weights
    if experts.own_norms:
        s["routing"] *= w["expert_scale"]
        normed = s["experts_norm"] = w.norm(x, "experts_norm")
    s |= {name: w.project(normed, name) for name in ("expert_gate", "expert_up")}
    s["expert_act"] = activate(w.spec.activation, s["expert_gate"])
    s["expert_product"] = s["expert_act"] * s["expert_up"]
    down = w["expert_down"].reshape(experts.count, -1, experts.width)
    products = s["expert_product"].reshape(len(x), experts.count, -1)
    s["experts_out"] = np.einsum("te,tew,ehw->th", s["routing"], products, down)
    if not experts.own_norms:
        return s["experts_out"]
    s["experts_post_norm"] = w.norm(s["experts_out"], "experts_post_norm")
    s["mlp_merged"] = s["dense_post_norm"] + s["experts_post_norm"]
    return s["mlp_merged"]
