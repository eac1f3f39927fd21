"""The pipeline models before the slices, which turn genai's token ids into all that a slice reads but its cache."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from sparkport.export.genai import legacy
from sparkport.export.genai.layout import PackageLayout, of_step
from sparkport.export.genai.stage import HostGraph, PipelineStage
from sparkport.export.genai.tables import look_up
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import GraphKey, Manifest, Slice
from sparkport.runtime.bundle.side import SIDE_WEIGHTS
from sparkport.runtime.bundle.spec import Kind
from sparkport.runtime.engine.masks import MASKED
from sparkport.runtime.engine.rotary import rotary_tables

# A refused input leaves its mark in the position, so that a generator cannot go on as if nothing was lost.
_BAD_TOKEN = -1


def advance(layout: PackageLayout, manifest: Manifest, data: DataFile) -> PipelineStage:
    """Track the position, since genai's own counts padding. The graph gives the tokens to run and their start."""
    g, vocab = HostGraph("advance", data), layout.spec.vocab
    ids = g.cast(g.Reshape(g.input("input_ids", "int32", (1, "tokens")), [-1]), "int64")
    position = g.input("position", "int64", (), default=np.array(0, np.int64))
    tokens = g.Compress(ids, g.Not(g.Equal(ids, vocab)), axis=0)
    unknown = g.Or(g.any(g.Or(g.Less(ids, 0), g.Greater(ids, vocab))), g.Equal(g.Size(tokens), 0))
    tokens, start, end = legacy.skip_first(g, manifest, tokens, position, g.Add(position, g.Size(tokens)))
    g.output("tokens", tokens, "int64", ("count",))
    g.output("start", g.Identity(start), "int64", ())
    g.output("next_position", g.Where(g.Less(position, 0), position, g.Where(unknown, _BAD_TOKEN, end)), "int64", ())
    return g.save(layout.keys)


def prepare(layout: PackageLayout, key: GraphKey, manifest: Manifest, data: DataFile) -> PipelineStage:
    """Embed the tokens, and make their rotary tables and masks. `manifest` names the package's tables."""
    g, spec, width = HostGraph(f"prepare_{layout.label(key)}", data), layout.spec, key.tokens
    zero = _refusals(g, layout, g.input("position", "int64", ()))
    start = g.Add(g.input("start", "int64", ()), zero)
    tokens = g.Add(g.input("tokens", "int64", ("count",)), zero)
    tokens = g.Slice(g.Concat(tokens, [0] * width, axis=0), [0], [width])
    embedded = g.Mul(look_up(g, manifest.embedding, (spec.vocab, spec.hidden), tokens), spec.embedding_scale)
    _give(g, layout, "x", layout.slices[0], "embedding", embedded, (1, width, spec.hidden))
    if spec.side:
        rows = look_up(g, manifest.side_table, (spec.vocab, spec.layers * spec.side), tokens)
        _sides(g, layout, rows, embedded, (width, spec.layers, spec.side))
    readers = {name: part for part in layout.slices for name in part.graphs[key.name].inputs}
    # Row i of a prompt follows all those before it, and that of a draft only its ancestors.
    follows = g.input("follows", "bool", (width, width)) if key.role == "draft" else g.Identity(np.tri(width) > 0)
    depths = g.Sub(g.ReduceSum(g.cast(follows, "int64"), [1]), 1)
    for kind in spec.rope:
        if part := readers.get(f"cos_{kind}"):
            _rotary(g, layout, part, kind, g.Add(start, g.Reshape(depths, [1, 1, width])), width)
        if part := readers.get(f"mask_{kind}"):
            _mask(g, layout, part, kind, start, follows, depths, layout.ports(part, key)[f"mask_{kind}"].shape)
    return g.save([key])


def _give(
    g: HostGraph, layout: PackageLayout, name: str, part: Slice, stage: str, x: ir.Value, shape: Sequence[int]
) -> None:
    encoding, basis = layout.bundle.encoding(part, stage), layout.bundle.basis(part, stage)
    g.output(name, g.encode(g.to_graph(x, basis, shape), encoding), encoding.dtype, shape)


def _sides(
    g: HostGraph, layout: PackageLayout, rows: ir.Value, embedded: ir.Value, shape: tuple[int, int, int]
) -> None:
    """Compute each layer's side input, as the runtime's `side_inputs` does."""
    spec, (width, _, side) = layout.spec, shape
    matrix, gain = (g.table(name, layout.bundle.side_weights[name]) for name in SIDE_WEIGHTS)
    projected = g.Mul(g.Reshape(g.MatMul(embedded, matrix), shape), spec.hidden**-0.5)
    normed = g.RMSNormalization(projected, gain, epsilon=spec.eps)
    sides = g.Mul(g.Add(g.Mul(g.Reshape(rows, shape), side**0.5), normed), 0.5**0.5)
    for part in layout.slices:
        for layer in part.layer_range:
            stage = f"layer{layer}.side_input"
            _give(g, layout, of_step(stage), part, stage, g.Gather(sides, layer, axis=1), (1, width, side))


def _refusals(g: HostGraph, layout: PackageLayout, position: ir.Value) -> ir.Value:
    marks = {_BAD_TOKEN: f"A token id is not within 0 to {layout.spec.vocab - 1}"}
    refusals = {cause: g.Equal(position, at) for at, cause in (marks | legacy.refusals(layout.bundle.manifest)).items()}
    refusals[f"The context of {layout.context} tokens is full"] = g.Greater(position, layout.context)
    return reduce(g.Add, (g.refuse(wrong, f"{cause}. Start a new generator.") for cause, wrong in refusals.items()))


def _rotary(g: HostGraph, layout: PackageLayout, part: Slice, kind: Kind, positions: ir.Value, width: int) -> None:
    """Look the angles up, so that the codes are the bundle's own whatever cosine the phone has."""
    everywhere = np.arange(layout.plain.context + layout.prompt.tokens)
    for name, values in zip(
        (f"cos_{kind}", f"sin_{kind}"), rotary_tables(layout.spec.rope[kind], everywhere), strict=True
    ):
        encoding = layout.bundle.encoding(part, name)
        rows = g.Gather(g.table(name, encoding.encode(values[0, 0])), positions)
        g.output(name, rows, encoding.dtype, (1, 1, width, values.shape[-1]))


def _mask(
    g: HostGraph,
    layout: PackageLayout,
    part: Slice,
    kind: Kind,
    start: ir.Value,
    follows: ir.Value,
    depths: ir.Value,
    shape: Sequence[int],
) -> None:
    """Output a mask over any unused slots, the ring and the new tokens. `depths` [rows, 1] are counted from `start`."""
    ring, (width, columns) = layout.ring(kind), shape[2:]
    encoding = layout.bundle.encoding(part, f"mask_{kind}")
    seen, hidden = map(float, encoding.encode(np.array([0, MASKED])))
    # How far before `start` each slot's token is: 1 for the newest. Adding beats an integer division for each slot.
    distance = g.Sub(g.Mod(start, ring), g.table(f"slots_{ring}", np.arange(ring)))
    distance, reach = g.Where(g.Greater(distance, 0), distance, g.Add(distance, ring)), start
    if kind == "sw" and (window := layout.spec.window):
        reach = g.Min(start, g.Sub(window - 1, depths))
        follows = g.And(follows, g.Less(g.Sub(depths, g.Transpose(depths)), window))
    past, new = (g.cast(g.Where(x, seen, hidden), encoding.dtype) for x in (g.LessOrEqual(distance, reach), follows))
    unused = np.full((width, columns - ring - width), hidden, encoding.dtype)
    mask = g.Concat(unused, g.Expand(past, [width, ring]), new, axis=1)
    g.output(f"mask_{kind}", g.Reshape(mask, shape), encoding.dtype, shape)
