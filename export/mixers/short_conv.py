"""A causal convolution over the last few tokens, channel by channel, and LFM2's layer, which is little more."""

import onnx_ir as ir

from sparkport.export.ops import Ops


def short_conv(g: Ops, layer: int, h: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
    hidden = g.spec.hidden
    before, after, x = g.split(g.project("in_proj", h, hidden, 3 * hidden), hidden, hidden, hidden)
    x = g.op("Mul", "conv_in", before, x)
    gated = g.op("Mul", "conv_gated", after, convolved := convolve(g, layer, x))
    for value in (x, convolved, gated):
        g.describe(value, heavy_tailed=True)
    return g.project("out_proj", gated, hidden, hidden), [x]


def convolve(g: Ops, layer: int, x: ir.Value, groups: int | None = None) -> ir.Value:
    """Add a causal convolution of `x` [1, tokens, channels], whose last rows the host keeps.

    With `groups`, the result has that many heads.
    """
    [history], taps, width = (
        g.ports("state", layer=layer, tensor="conv"),
        g.spec.conv_taps or 0,
        g.spec.conv_width(layer),
    )
    shape: tuple[int, ...] = (width,)
    if groups:
        history, x, shape = (
            g.by_head(history, taps - 1, groups),
            g.by_head(x, g.tokens, groups),
            (groups, 1, width // groups),
        )
    window = g.move("Concat", history, x, axis=(axis := 2 if groups else 1))
    rows = (g.cut(window, axis, tap, tap + g.tokens) for tap in range(taps))
    return g.total(
        "conv", [g.op("Mul", f"conv/tap{i}", x, g.weight(f"conv.{i}.weight", *shape)) for i, x in enumerate(rows)]
    )
