"""The attention half of a layer."""

import onnx_ir as ir

from sparkport.export.ops import Ops
from sparkport.runtime.bundle.spec import Kind, Sizes

# The 8 Gen 1 can get attention wrong unless a KV head's query rows are a multiple of this.
ROW_MULTIPLE = 8


class Attention:
    """It keeps what the layers of a graph share."""

    def __init__(self, g: Ops) -> None:
        self.g = g
        for kind in g.signature.kinds:
            for table, rule in (("cos", "rotary"), ("sin", "rotary"), ("mask", "mask")):
                g.describe(g.inputs[f"{table}_{kind}"], range=rule)
        self._signed_sin = {kind: self._sign(kind) for kind in g.signature.kinds}
        self._masks: dict[tuple[Kind, int], ir.Value] = {}

    def __call__(self, layer: int, h: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        """The branch's output, and what the host stores of K and V."""
        g, spec, kind, sizes = self.g, self.g.spec, self.g.spec.kinds[layer], self.g.spec.sizes(layer)
        heads, kv_heads, size = sizes.heads, sizes.kv_heads, sizes.head_dim
        q, k, v = (
            self._to_heads(g.project(stage, h, spec.hidden, count * size, bias=spec.qkv_bias), count)
            for stage, count in (("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads))
        )
        if spec.qk_norm:
            q, k = g.norm("q_norm", q, size), g.norm("k_norm", k, size)
        q = g.within("queries", self._rotary("q_rope", g.within("queries", q), kind, size))
        k, v = g.within("keys", self._rotary("k_rope", k, kind, size)), g.within("values", v)
        if g.form.balance_keys:
            q, k = self._balance(q, k, sizes)

        # The NPU cannot compute straight into the cache's type, so the new entries are encoded once more.
        k, v = (g.copy(g.op("Identity", f"{side}_cache/new", x), x, range="cache") for side, x in (("k", k), ("v", v)))
        caches = [g.inputs[f"{side}_cache_{layer - g.signature.layers.start}"] for side in "kv"]
        if rolling := g.geometry.drops_oldest(kind, g.tokens):
            caches = [g.cut(cache, 2, 1, g.geometry.slots(kind)) for cache in caches]
        keys, values = (g.move("Concat", cache, new, axis=2) for cache, new in zip(caches, (k, v), strict=True))
        attended = g.within("values", self._attend(q, keys, values, kind, sizes))

        if spec.attn_gate:
            gate = g.activate("attn_gate", g.project("g_proj", h, spec.hidden, heads), spec.attn_gate)
            attended = g.within("values", g.op("Mul", "attn_gated", attended, self._to_heads(gate, heads)))
        output = g.project("o_proj", self._from_heads(attended), heads * size, spec.hidden)
        return output, [keys, values] if rolling else [k, v]

    def _attend(self, q: ir.Value, keys: ir.Value, values: ir.Value, kind: Kind, sizes: Sizes) -> ir.Value:
        g, rows = self.g, sizes.group * self.g.tokens
        padded = -(-rows // ROW_MULTIPLE) * ROW_MULTIPLE if g.form.pad_rows else rows
        # Query heads that share a KV head become rows of one matrix, so that K and V are never repeated.
        q = self._filled(g.reshape(q, 1, sizes.kv_heads, rows, -1), rows, padded)
        scores = g.op("MatMul", "scores", q, g.move("Transpose", keys, perm=[0, 1, 3, 2]))
        masked = g.op("Add", "masked_scores", scores, self._mask(kind, padded))
        probs = g.op("Softmax", "attn_probs", masked, axis=-1)
        for value, rule in ((scores, "scores"), (masked, "masked_scores"), (probs, "unit")):
            g.describe(value, range=rule, by_key=True)
        attended = g.op("MatMul", "attn_out/rows", probs, values)
        if padded > rows:
            attended = g.cut(attended, 2, 0, rows)
        return g.op("Reshape", "attn_out", attended, g.constant([1, sizes.heads, g.tokens, sizes.head_dim]))

    def _rotary(self, stage: str, x: ir.Value, kind: Kind, size: int) -> ir.Value:
        g, dims = self.g, self.g.spec.rope[kind].dims
        kept: list[ir.Value] = []
        if dims < size:
            x, *kept = g.split(x, dims, size - dims)
        swapped = g.move("Concat", *reversed(g.split(x, dims // 2, dims // 2)), axis=3)
        along = g.op("Mul", f"{stage}/cos", x, g.inputs[f"cos_{kind}"])
        across = g.op("Mul", f"{stage}/sin", swapped, self._signed_sin[kind])
        if not kept:
            return g.op("Add", stage, along, across)
        return g.op("Concat", stage, g.op("Add", f"{stage}/turned", along, across), *kept, axis=3)

    def _balance(self, q: ir.Value, k: ir.Value, sizes: Sizes) -> tuple[ir.Value, ir.Value]:
        """Centre and even out the keys. The scores of a row all move alike."""
        g, size = self.g, sizes.head_dim
        q = g.copy(g.op("Mul", "q_scaled", q, g.weight("q_scaled.factor", sizes.heads, 1, size)), q, applies="scale")
        each = sizes.kv_heads, 1, size
        k = g.copy(g.op("Sub", "k_centred", k, g.weight("k_centred.mean", *each)), k, applies="offset")
        k = g.copy(g.op("Mul", "k_scaled", k, g.weight("k_scaled.factor", *each)), k, applies="scale")
        turn = g.weight("qk_mix.matrix", size, size, role="mix")
        q = g.copy(g.op("MatMul", "q_mixed", q, turn), q, applies="rotation")
        return q, g.copy(g.op("MatMul", "k_mixed", k, turn), k, applies="rotation")

    def _to_heads(self, x: ir.Value, heads: int) -> ir.Value:
        g = self.g
        if g.tokens == 1:
            return g.with_heads(g.reshape(x, 1, heads, 1, -1), heads)
        return g.with_heads(g.move("Transpose", g.reshape(x, 1, g.tokens, heads, -1), perm=[0, 2, 1, 3]), heads)

    def _from_heads(self, x: ir.Value) -> ir.Value:
        g = self.g
        if g.tokens > 1:
            x = g.move("Transpose", x, perm=[0, 2, 1, 3])
        return g.with_heads(g.reshape(x, 1, g.tokens, -1), None)

    def _sign(self, kind: Kind) -> ir.Value:
        """Negating half of the table once spares every head a negation."""
        g, half = self.g, self.g.spec.rope[kind].dims // 2
        return g.move("Mul", g.inputs[f"sin_{kind}"], g.constant([-1] * half + [1] * half, g.dtype))

    def _mask(self, kind: Kind, rows: int) -> ir.Value:
        """Repeated for each query head of a group, once a graph: cheaper than unfolding every layer's scores."""
        mask, tokens = self.g.inputs[f"mask_{kind}"], self.g.tokens
        if (kind, rows) not in self._masks:
            self._masks[kind, rows] = mask if tokens == 1 else self._filled(mask, tokens, rows)
        return self._masks[kind, rows]

    def _filled(self, x: ir.Value, rows: int, wanted: int) -> ir.Value:
        """Its `rows` repeated. On the NPU, copies are cheaper padding than zeros."""
        times, rest = divmod(wanted, rows)
        parts = [x] * times + ([self.g.cut(x, 2, 0, rest)] if rest else [])
        return x if len(parts) == 1 else self.g.move("Concat", *parts, axis=2)
