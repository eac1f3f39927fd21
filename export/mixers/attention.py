"""The attention half of a layer. Q, K and V are lists: one tensor of all heads, or with the heads apart one each."""

from functools import partial

import onnx_ir as ir

from sparkport.export.builder import stage_of
from sparkport.export.mixers.attend import Attend
from sparkport.export.ops import Ops
from sparkport.runtime.bundle.signature import kv_owner, shares_kv
from sparkport.runtime.bundle.spec import Kind, Sizes

Pieces = list[ir.Value]


class Attention:
    """A builder of attention branches, which keeps the values that the layers of a graph share."""

    def __init__(self, g: Ops) -> None:
        self.g, self._attend = g, Attend(g)
        for port in g.signature.ports("cos", "sin", "mask"):
            assert port.kind
            rule = {"range": "rotary", "peak": g.spec.rope[port.kind].amplitude}
            g.describe(g.inputs[port.name], **{"range": "mask"} if port.role == "mask" else rule)
        self._signed_sin = {kind: self._sign(kind) for kind in g.signature.kinds if g.signature.rotates(kind)}
        self._entries: dict[int, list[Pieces]] = {}

    def __call__(self, layer: int, h: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        """Add a layer's attention. Return its output, and the K and V that the host stores."""
        g, spec, kind, sizes = self.g, self.g.spec, self.g.spec.kinds[layer], self.g.spec.sizes(layer)
        heads, size, owner = sizes.heads, sizes.head_dim, kv_owner(spec, layer)
        # K and V that several layers read, or V that is normed or gated by channel, keep the checkpoint's basis.
        alone = sizes.kv_from is None and not shares_kv(spec, layer)
        balanced, mark_values = (
            alone and g.form.balance_keys,
            alone and not (spec.v_norm or sizes.k_as_v or spec.gate_in_query),
        )

        q, gates = self._project("q_proj", h, heads, size * (1 + spec.gate_in_query)), Pieces()
        if spec.gate_in_query:
            q, gates = map(list, zip(*(g.split(piece, size, size) for piece in q), strict=True))
        q = g.each(partial(self._query, kind, sizes, balanced), q)
        if sizes.kv_from is None:
            k = self._project("k_proj", h, sizes.kv_heads, size)
            v = k if sizes.k_as_v else self._project("v_proj", h, sizes.kv_heads, size)
            if mark_values:
                g.within("values", v[0])
            self._entries[layer] = [
                g.each(partial(self._key, kind, sizes, alone), k),
                g.each(partial(self._value, sizes), v),
            ]
        elif owner not in self._entries:
            self._entries[owner] = [self._shared(entries, sizes.kv_heads) for entries in g.ports("shared", layer=owner)]
        caches, (k, v) = g.ports("cache", layer=owner), self._entries[owner]
        attended, state = self._attend(q, k, v, caches, kind, sizes, stores=sizes.kv_from is None)
        if mark_values:
            g.within("values", attended[0])

        if gates:
            gates = g.each(partial(g.op, "Sigmoid", "attn_gate"), gates)
            attended = g.each(partial(g.op, "Mul", "attn_gated"), attended, gates)
        if spec.attn_gate:
            gate = g.activate("attn_gate", g.project("g_proj", h, spec.hidden, heads), spec.attn_gate)
            attended = g.each(partial(g.op, "Mul", "attn_gated"), attended, self._to_heads(gate, heads, 1))
            if mark_values:
                g.within("values", attended[0])
        return g.project("o_proj", self._from_heads(attended), heads * size, spec.hidden), state

    def _project(self, stage: str, h: ir.Value, heads: int, size: int) -> Pieces:
        spec = self.g.spec
        return self._to_heads(self.g.project(stage, h, spec.hidden, heads * size, bias=spec.qkv_bias), heads, size)

    def _shared(self, entries: ir.Value, heads: int) -> Pieces:
        """Take in the new K or V of a layer in another slice."""
        self.g.describe(entries, range="cache", heads=heads)
        return list(self.g.split(entries, *[1] * heads, axis=1)) if self._attend.heads_apart else [entries]

    def _query(self, kind: Kind, sizes: Sizes, balanced: bool, q: ir.Value) -> ir.Value:
        g, size = self.g, sizes.head_dim
        if g.spec.qk_norm:
            q = self._norm("q_norm", q, sizes.heads, size)
        q = g.within("queries", self._rotary("q_rope", g.within("queries", q), kind, sizes))
        if balanced:
            factor = g.weight("q_scaled.factor", sizes.heads, 1, size)
            q = self._mix("q_mixed", g.copy(g.op("Mul", "q_scaled", q, factor), q, applies="scale"), size)
        return q

    def _key(self, kind: Kind, sizes: Sizes, alone: bool, k: ir.Value) -> ir.Value:
        """Prepare the keys for the cache. They may be centred, since that moves all the scores of a row alike."""
        g, size, each = self.g, sizes.head_dim, (sizes.kv_heads, 1, sizes.head_dim)
        if g.spec.qk_norm:
            k = self._norm("k_norm", k, sizes.kv_heads, size)
        k = g.within("keys", self._rotary("k_rope", k, kind, sizes))
        if alone and (g.form.balance_keys or g.form.centre_keys):
            k = g.copy(g.op("Sub", "k_centred", k, g.weight("k_centred.mean", *each)), k, applies="offset")
        if alone and g.form.balance_keys:
            k = g.copy(g.op("Mul", "k_scaled", k, g.weight("k_scaled.factor", *each)), k, applies="scale")
            k = self._mix("k_mixed", k, size)
        return self._entry("k", k)

    def _value(self, sizes: Sizes, v: ir.Value) -> ir.Value:
        if self.g.spec.v_norm:
            v = self._norm("v_norm", v, sizes.kv_heads, sizes.head_dim, gain=False)
        return self._entry("v", v)

    def _norm(self, stage: str, x: ir.Value, heads: int, size: int, *, gain: bool = True) -> ir.Value:
        """Normalise each head. Heads and tokens are laid end to end for it, except for one quantised token.

        After a norm of [heads, tokens, size], QNN 2.51 gets the next op wrong or cannot compile it, at 2 to 7 heads.
        In float, it gets the norm of one token wrong at more than 8 heads.
        """
        g = self.g
        if not g.form.tuned or self._attend.heads_apart or heads == 1 or (g.tokens == 1 and not g.form.floats):
            return g.norm(stage, x, size, gain=gain)
        return g.reshape(g.norm(stage, g.reshape(x, 1, 1, -1, size), size, gain=gain), 1, heads, g.tokens, size)

    def _mix(self, stage: str, x: ir.Value, size: int) -> ir.Value:
        turn = self.g.weight("qk_mix.matrix", size, size, role="mix")
        return self.g.copy(self.g.op("MatMul", stage, x, turn), x, applies="rotation")

    def _entry(self, side: str, x: ir.Value) -> ir.Value:
        """Encode a new entry once more, since the NPU cannot compute straight into the cache's type."""
        return self.g.copy(self.g.op("Identity", f"{side}_cache/new", x), x, range="cache")

    def _rotary(self, stage: str, x: ir.Value, kind: Kind, sizes: Sizes) -> ir.Value:
        g, dims, size = self.g, self.g.spec.rope[kind].dims, sizes.head_dim
        if not sizes.rotary:
            return g.op("Identity", stage, x)
        kept: list[ir.Value] = []
        if dims < size:
            x, *kept = g.split(x, dims, size - dims)
        swapped = g.move("Concat", *reversed(g.split(x, dims // 2, dims // 2)), axis=3)
        along = g.op("Mul", f"{stage}/cos", x, *g.ports("cos", kind=kind))
        across = g.op("Mul", f"{stage}/sin", swapped, self._signed_sin[kind])
        g.describe(along, biased=g.stages[stage_of(x)].biased)
        if not kept:
            return g.op("Add", stage, along, across)
        return g.op("Concat", stage, g.op("Add", f"{stage}/turned", along, across), *kept, axis=3)

    def _to_heads(self, x: ir.Value, heads: int, size: int) -> Pieces:
        g = self.g
        if self._attend.heads_apart:
            pieces = list(g.split(g.reshape(x, 1, 1, g.tokens, -1), *[size] * heads))
        elif g.tokens == 1:
            pieces = [g.reshape(x, 1, heads, 1, -1)]
        else:
            pieces = [g.move("Transpose", g.reshape(x, 1, g.tokens, heads, -1), perm=[0, 2, 1, 3])]
        return [g.with_heads(piece, heads) for piece in pieces]

    def _from_heads(self, pieces: Pieces) -> ir.Value:
        g, x = self.g, self.g.join(pieces, axis=3)
        if g.tokens > 1 and not self._attend.heads_apart:
            x = g.move("Transpose", x, perm=[0, 2, 1, 3])
        return g.with_heads(g.reshape(x, 1, g.tokens, -1), None)

    def _sign(self, kind: Kind) -> ir.Value:
        """Negate half of the sine table once, which spares every head a negation."""
        g, half = self.g, self.g.spec.rope[kind].dims // 2
        return g.move("Mul", *g.ports("sin", kind=kind), g.constant([-1] * half + [1] * half, g.dtype))
