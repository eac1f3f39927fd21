"""The gated delta rule of Qwen3.5. For each token, with the state S of a head:

    update = beta * (v - decay * k S),   S = decay * S + kᵀ update,   out = q S

The projections and the convolution are quantised. The rule itself stays in floats, which the NPU runs in 16 bits: in
integers a long chat loses 40 dB. Tokens go in chunks, and all those of a chunk are solved for at once.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from sparkport.export.mixers.short_conv import convolve
from sparkport.export.ops import Ops
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.signature import DECAY_SCALE, PENDING_ROWS

LEAST_LOG = -20.0
"""A decay's logarithm is clipped here. The NPU's Exp gives garbage far below."""
_CHUNK = 32
_L2_EPSILON = 1e-6
# The softplus is carried times e to this, which keeps a small one among the normal 16-bit floats.
_LIFT = 5.5


def decay_rate(a_log: Array) -> Array:
    """Return the graph's weight for a checkpoint's `A_log`."""
    return np.asarray(-np.exp(a_log.astype(np.float64) - _LIFT) * DECAY_SCALE, np.float32)


class GatedDelta:
    def __init__(self, g: Ops, layer: int) -> None:
        assert g.spec.delta
        self.g, self._layer, self._sizes, self._heads = g, layer, g.spec.delta, g.spec.delta.value_heads

    def __call__(self, h: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        g, sizes, hidden, values = self.g, self._sizes, self.g.spec.hidden, self._sizes.widths[2]
        x = g.project("conv_in", h, hidden, sum(sizes.widths))
        gate = g.project("z_proj", h, hidden, values)
        beta, decay = (g.project(stage, h, hidden, self._heads) for stage in ("beta_proj", "decay_proj"))
        groups = sizes.conv_head and sum(sizes.widths) // sizes.conv_head
        active = g.activate("conv_act", convolve(g, self._layer, x, groups), "silu")
        q, k, v = self._by_head(active)
        q, k, decay = self._unit("delta_q", q), self._unit("delta_k", k), self._log_decay(decay)
        beta = g.by_head(g.activate("delta_beta", beta, "sigmoid"), g.tokens, self._heads)
        update, out = self._recur(q, k, v, beta, decay)
        # The queries lack their factor of 1 / sqrt(key_dim), which the norm would undo but for its epsilon.
        gain, epsilon = g.weight("delta_normed.weight", sizes.value_dim, role="float"), g.spec.eps * sizes.key_dim
        normed = self._norm(self._steps("delta_normed"), out, gain, epsilon)
        normed = g.op("Reshape", "delta_normed", normed, g.constant([1, self._heads, g.tokens, -1]))
        rows = normed if g.tokens == 1 else g.move("Transpose", normed, perm=[0, 2, 1, 3])
        gated = g.op("Mul", "delta_gated", gate := g.activate("z_act", gate, "silu"), g.reshape(rows, 1, g.tokens, -1))
        for value in (active, gate, gated):
            g.describe(value, heavy_tailed=True)
        return g.project("out_proj", gated, values, hidden), [x, k, update, decay]

    def _unit(self, stage: str, x: ir.Value) -> ir.Value:
        """Return each key head at length 1, once for every value head that shares it."""
        g, sizes = self.g, self._sizes
        x = g.join([x] * (self._heads // sizes.key_heads), 2)
        gain, epsilon = [sizes.key_dim**-0.5] * sizes.key_dim, _L2_EPSILON / sizes.key_dim
        return self._joined(stage, [self._norm(self._steps(stage), x, gain, epsilon)])

    def _norm(self, op: Any, x: ir.Value, gain: ir.Value | ArrayLike, epsilon: float) -> ir.Value:
        """Lay heads and tokens end to end and normalise them. QNN gets a float norm of several heads wrong."""
        rows = op("Reshape", x, self.g.constant([1, 1, self._heads * self.g.tokens, -1]))
        return cast(ir.Value, op("RMSNormalization", rows, gain, axis=-1, epsilon=epsilon))

    def _log_decay(self, a: ir.Value) -> ir.Value:
        """The NPU's own Softplus is wrong, so this is relu(x) + 2 atanh(t / (2 + t)), with t = exp(-|x|)."""
        g, op, lift = self.g, self._steps("delta_decay"), math.exp(_LIFT)
        x = op("Add", a, g.weight("decay_bias.weight", self._heads, role="float"))
        lifted = op("Exp", op("Add", op("Clip", op("Neg", op("Abs", x)), LEAST_LOG, 0), [_LIFT]))
        ratio = op("Div", lifted, op("Add", op("Mul", lifted, [1 / lift]), [2]))
        square = op("Mul", *[op("Mul", ratio, [1 / lift])] * 2)
        series = op("Add", op("Mul", square, [2 / 9]), [2 / 7])
        for term in (5, 3, 1):
            series = op("Add", op("Mul", series, square), [2 / term])
        softplus = op("Add", op("Mul", op("Relu", x), [lift]), op("Mul", ratio, series))
        rate = g.weight("decay_rate.weight", self._heads, role="float")
        logs = op("Clip", op("Mul", softplus, rate), LEAST_LOG * DECAY_SCALE, 0)
        logs = logs if g.tokens == 1 else op("Transpose", logs, perm=[0, 2, 1])
        return self._op("Reshape", "delta_decay", logs, g.constant([1, self._heads, g.tokens, 1]))

    def _recur(self, *inputs: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the updates and the outputs, from q, k, v, beta and the decay, each [1, heads, tokens, size]."""
        g, op, out = self.g, self._steps("delta_update"), self._steps("delta_out")
        counts = [min(_CHUNK, g.tokens - start) for start in range(0, g.tokens, _CHUNK)]
        state, updates, outputs = self._whole_state() if len(counts) > 1 else None, [], []
        for rows, q, k, v, beta, logs in zip(counts, *(g.split(x, *counts, axis=2) for x in inputs), strict=True):
            keys, (since_start, between) = g.move("Transpose", k, perm=[0, 1, 3, 2]), self._decays(logs, rows)
            probes = op("Concat", op("Mul", q, since_start), op("Mul", k, since_start), axis=2)
            seen, recalled = g.split(op("MatMul", probes, state) if state else self._read(probes), rows, rows, axis=2)
            update, scores = op("Mul", op("Sub", v, recalled), beta), out("MatMul", q, keys)
            if between:
                overlaps = op("Mul", op("Mul", op("MatMul", k, keys), beta), between)
                update, scores = op("MatMul", self._inverse(overlaps, rows), update), out("Mul", scores, between)
            updates.append(update)
            outputs.append(out("Add", seen, out("MatMul" if between else "Mul", scores, update)))
            if between and len(updates) < len(counts):
                whole, each = (g.cut(x, 2, rows - 1, rows) for x in (since_start, between))
                state = op("Add", op("Mul", state, whole), op("MatMul", op("Mul", keys, each), update))
        return self._joined("delta_update", updates), self._joined("delta_out", outputs)

    def _decays(self, logs: ir.Value, rows: int) -> tuple[ir.Value, ir.Value | None]:
        """Return the decay from a chunk's start to each row, and from each row to each later one.

        Each is summed directly: differences of running sums would lose a slow decay after a fast one.
        """
        g, op, lower = self.g, self._steps("delta_update"), np.tri(rows)

        def exp(sums: ir.Value) -> ir.Value:
            return op("Exp", op("Clip", op("Mul", sums, [1 / DECAY_SCALE]), LEAST_LOG, 0))

        if rows == 1:
            return exp(logs), None
        so_far = op("Mul", g.move("Transpose", logs, perm=[0, 1, 3, 2]), lower)
        between = exp(op("MatMul", so_far, np.tri(rows, k=-1)))
        return exp(op("MatMul", so_far, np.ones((rows, 1)))), op("Mul", between, lower)

    def _inverse(self, products: ir.Value, rows: int) -> ir.Value:
        """Invert I + L, for the strictly lower part L of `products`, by doubling the size of the solved blocks.

        The shorter product (I - L)(I + L²)… overflows when one key is repeated.
        """
        op, (row, column) = self._steps("delta_update"), np.indices((rows, rows))

        def corners(size: int) -> Array:
            return (row // size == column // size + 1) & (row // size % 2 == 1)

        inverse = op("Add", op("Mul", products, -1.0 * corners(1)), np.eye(rows))
        for size in (1 << power for power in range(1, (rows - 1).bit_length())):
            inverse = op(
                "Sub", inverse, op("MatMul", op("MatMul", inverse, op("Mul", products, corners(size))), inverse)
            )
        return inverse

    def _read(self, probes: ir.Value) -> ir.Value:
        """Return probes times S, without folding the pending rows into S."""
        op, (state, keys, updates, each, whole) = self._steps("delta_update"), self._state()
        recent = op("MatMul", op("Mul", op("MatMul", probes, keys), each), updates)
        return op("Add", op("Mul", op("MatMul", probes, state), whole), recent)

    def _whole_state(self) -> ir.Value:
        op, (state, keys, updates, each, whole) = self._steps("delta_update"), self._state()
        return op("Add", op("Mul", state, whole), op("MatMul", op("Mul", keys, each), updates))

    def _state(self) -> list[ir.Value]:
        """Return S, the pending rows' transposed keys and their updates, and what is left of those and of S."""
        g = self.g
        _, *ports = g.ports("state", layer=self._layer)
        for port in ports:
            g.describe(port, range="float")
        state, k, updates, decays = ports
        return [state, g.move("Transpose", k, perm=[0, 1, 3, 2]), updates, *g.split(decays, PENDING_ROWS, 1)]

    def _by_head(self, active: ir.Value) -> Sequence[ir.Value]:
        """Split the convolution's result into q, k and v, each [1, heads, tokens, size]."""
        g, sizes = self.g, self._sizes
        heads = sizes.key_heads, sizes.key_heads, sizes.value_heads
        if sizes.conv_head:
            return g.split(active, *heads, axis=1)
        # With one Split in place of these Slices, the NPU gets an fp16 graph wrong.
        ends = list(accumulate(sizes.widths, initial=0))
        return [g.by_head(g.cut(active, 2, *ends[i : i + 2]), g.tokens, count) for i, count in enumerate(heads)]

    def _joined(self, stage: str, chunks: list[ir.Value]) -> ir.Value:
        return self._op("Reshape", stage, self.g.join(chunks, 2), self.g.constant([1, self._heads, self.g.tokens, -1]))

    def _steps(self, stage: str) -> Any:
        """Return a function that adds one op on the way to a stage."""
        return lambda kind, *inputs, **more: self._op(kind, f"{stage}/step{len(self.g.graph)}", *inputs, **more)

    def _op(self, kind: str, name: str, *inputs: ir.Value | ArrayLike, **attributes: Any) -> ir.Value:
        g = self.g
        values = [x if isinstance(x, ir.Value) else g.constant(x, g.dtype) for x in inputs]
        result = g.with_heads(g.op(kind, name, *values, **attributes), self._heads)
        g.describe(result, range="float", heads=self._heads)
        return result
