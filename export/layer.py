"""The decoder layer, for every architecture and any number of tokens."""

from dataclasses import dataclass
from math import gcd

import onnx_ir as ir

from export.builder import Builder
from runtime.manifest import Gelu, Settings
from runtime.signature import Signature
from runtime.spec import Kind, Spec

# The 8 Gen 1 can get attention wrong unless a KV head's query rows are a multiple of this.
ROW_MULTIPLE = 8
_FEW_TOKENS = 8
_MOST_BLOCKS = 64


@dataclass(frozen=True)
class Form:
    """The choices that change a layer's ops."""

    gelu: Gelu = "exact"
    half: bool = False
    balance_keys: bool = False
    mix_product: bool = False
    pad_rows: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "Form":
        switches = {name: name in settings.methods for name in ("balance_keys", "mix_product", "pad_rows")}
        return cls(settings.gelu, settings.recipe == "fp16", **switches)


def product_block(spec: Spec) -> int:
    """How many channels of the MLP's product are mixed together at run time. 8 bits hold a Hadamard matrix exactly."""
    return gcd(spec.mlp, 256)


class Layers:
    def __init__(self, builder: Builder, signature: Signature, form: Form) -> None:
        self.g, self.form, self.tokens = builder, form, signature.tokens
        self.geometry, self.spec = signature.geometry, signature.geometry.spec
        self.rows = self.spec.group * self.tokens
        self.padded_rows = -(-self.rows // ROW_MULTIPLE) * ROW_MULTIPLE if form.pad_rows else self.rows
        self.signed_sin = {kind: self._signed_sin(kind) for kind in signature.kinds}
        self.masks = {kind: self._mask(kind) for kind in signature.kinds}

    def emit(self, x: ir.Value, layer: int, k_cache: ir.Value, v_cache: ir.Value) -> tuple[ir.Value, ...]:
        """The layer's output, and what the host stores of K and V."""
        g, spec, kind = self.g, self.spec, self.spec.kinds[layer]
        g.scope = f"layer{layer}."

        h = self.norm("attn_norm", x)
        q = self.to_heads(self.project("q_proj", h, spec.qkv_bias), spec.heads)
        k = self.to_heads(self.project("k_proj", h, spec.qkv_bias), spec.kv_heads)
        v = self.to_heads(self.project("v_proj", h, spec.qkv_bias), spec.kv_heads)
        if spec.qk_norm:
            q, k = self.norm("q_norm", q), self.norm("k_norm", k)
        q, k = self.rotary("q_rope", q, kind), self.rotary("k_rope", k, kind)
        if self.form.balance_keys:
            q, k = self.balance(q, k)

        # The NPU cannot compute straight into the cache's type, so the new entries are encoded once more.
        k, v = g.op("Identity", "k_cache/new", k), g.op("Identity", "v_cache/new", v)
        rolling = self.geometry.drops_oldest(kind, self.tokens)
        if rolling:
            k_cache, v_cache = (g.cut(cache, 2, 1, self.geometry.slots(kind)) for cache in (k_cache, v_cache))
        keys, values = g.move("Concat", k_cache, k, axis=2), g.move("Concat", v_cache, v, axis=2)
        attended = self.attend(q, keys, values, self.masks[kind])

        if spec.attn_gate:
            gate = self.activate("attn_gate", self.project("g_proj", h), spec.attn_gate)
            attended = g.op("Mul", "attn_gated", attended, self.to_heads(gate, spec.heads))
        x = g.op("Add", "attn_residual", x, self.project("o_proj", self.from_heads(attended)))

        h = self.norm("mlp_norm", x)
        gate, up = self.project("gate_proj", h), self.project("up_proj", h)
        product = g.op("Mul", "mlp_product", self.activate("mlp_act", gate, spec.activation), up)
        if self.form.mix_product:
            product = self.mix(product)
        x = g.op("Add", "hidden", x, self.project("down_proj", product))
        return (x, keys, values) if rolling else (x, k, v)

    def attend(self, q: ir.Value, keys: ir.Value, values: ir.Value, mask: ir.Value) -> ir.Value:
        g, spec, tokens = self.g, self.spec, self.tokens
        # Query heads that share a KV head become rows of one matrix, so that K and V are never repeated.
        q = self._filled(g.reshape(q, 1, spec.kv_heads, self.rows, -1), self.rows)
        scores = g.op("MatMul", "scores", q, g.move("Transpose", keys, perm=[0, 1, 3, 2]))
        probs = g.op("Softmax", "attn_probs", g.op("Add", "masked_scores", scores, mask), axis=-1)
        attended = g.op("MatMul", "attn_out/rows", probs, values)
        if self.padded_rows > self.rows:
            attended = g.cut(attended, 2, 0, self.rows)
        return g.op("Reshape", "attn_out", attended, g.constant([1, spec.heads, tokens, spec.head_dim]))

    def rotary(self, stage: str, x: ir.Value, kind: Kind) -> ir.Value:
        g, dims = self.g, self.spec.rope[kind].dims
        kept: list[ir.Value] = []
        if dims < self.spec.head_dim:
            x, *kept = g.split(x, dims, self.spec.head_dim - dims)
        swapped = g.move("Concat", *reversed(g.split(x, dims // 2, dims // 2)), axis=3)
        along = g.op("Mul", f"{stage}/cos", x, g.inputs[f"cos_{kind}"])
        across = g.op("Mul", f"{stage}/sin", swapped, self.signed_sin[kind])
        if not kept:
            return g.op("Add", stage, along, across)
        return g.op("Concat", stage, g.op("Add", f"{stage}/turned", along, across), *kept, axis=3)

    def balance(self, q: ir.Value, k: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Centre and even out the keys for an 8-bit cache. The scores of a row all move alike."""
        g = self.g
        q = g.op("Mul", "q_scaled", q, g.weight("q_scaled.factor"))
        k = g.op("Sub", "k_centred", k, g.weight("k_centred.mean"))
        k = g.op("Mul", "k_scaled", k, g.weight("k_scaled.factor"))
        turn = g.weight("qk_mix.matrix")
        return g.op("MatMul", "q_mixed", q, turn), g.op("MatMul", "k_mixed", k, turn)

    def mix(self, product: ir.Value) -> ir.Value:
        """For a few tokens the blocks are cheapest as rows of one MatMul; for many, as a MatMul each."""
        g, block, matrix = self.g, product_block(self.spec), self.g.weight("mlp_mix.matrix")
        if self.tokens <= _FEW_TOKENS or self.spec.mlp > _MOST_BLOCKS * block:
            rows = g.op("MatMul", "mlp_mixed/rows", g.reshape(product, 1, -1, block), matrix)
            return g.op("Reshape", "mlp_mixed", rows, g.constant([1, self.tokens, self.spec.mlp]))
        blocks = g.split(product, *[block] * (self.spec.mlp // block))
        mixed = [g.op("MatMul", f"mlp_mixed/block{i}", x, matrix) for i, x in enumerate(blocks)]
        return g.op("Concat", "mlp_mixed", *mixed, axis=-1)

    def activate(self, stage: str, x: ir.Value, function: str) -> ir.Value:
        g = self.g
        if function == "sigmoid":
            return g.op("Sigmoid", stage, x)
        if function == "gelu" and self.form.gelu != "sigmoid":
            return g.op("Gelu", stage, x, approximate="tanh" if self.form.gelu == "tanh" else "none")
        steep = g.op("Mul", f"{stage}_steep", x, g.constant([1.702], g.dtype)) if function == "gelu" else x
        return g.op("Mul", stage, x, g.op("Sigmoid", f"{stage}_sigmoid", steep))

    def norm(self, stage: str, x: ir.Value) -> ir.Value:
        return self.g.op("RMSNormalization", stage, x, self.g.weight(f"{stage}.weight"), axis=-1, epsilon=self.spec.eps)

    def project(self, stage: str, x: ir.Value, bias: bool = False) -> ir.Value:
        g = self.g
        product = g.op("MatMul", f"{stage}/product" if bias else stage, x, g.weight(f"{stage}.weight"))
        return g.op("Add", stage, product, g.weight(f"{stage}.bias")) if bias else product

    def to_heads(self, x: ir.Value, heads: int) -> ir.Value:
        if self.tokens == 1:
            return self.g.reshape(x, 1, heads, 1, -1)
        return self.g.move("Transpose", self.g.reshape(x, 1, self.tokens, heads, -1), perm=[0, 2, 1, 3])

    def from_heads(self, x: ir.Value) -> ir.Value:
        if self.tokens > 1:
            x = self.g.move("Transpose", x, perm=[0, 2, 1, 3])
        return self.g.reshape(x, 1, self.tokens, -1)

    def _signed_sin(self, kind: Kind) -> ir.Value:
        """Negating half of the table once spares every head a negation."""
        g, half = self.g, self.spec.rope[kind].dims // 2
        return g.move("Mul", g.inputs[f"sin_{kind}"], g.constant([-1] * half + [1] * half, g.dtype))

    def _mask(self, kind: Kind) -> ir.Value:
        """Repeated for each query head of a group, once a graph: cheaper than unfolding every layer's scores."""
        mask = self.g.inputs[f"mask_{kind}"]
        return mask if self.tokens == 1 else self._filled(mask, self.tokens)

    def _filled(self, x: ir.Value, rows: int) -> ir.Value:
        """Its `rows` repeated up to a KV head's padded rows. On the NPU, copies are cheaper padding than zeros."""
        times, rest = divmod(self.padded_rows, rows)
        parts = [x] * times + ([self.g.cut(x, 2, 0, rest)] if rest else [])
        return x if len(parts) == 1 else self.g.move("Concat", *parts, axis=2)
