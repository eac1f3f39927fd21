"""The stages that write the KV cache, in place: genai gives a `present` output the buffer of its `past` input."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from sparkport.export.genai.layout import Cache, PackageLayout, of_step
from sparkport.export.genai.recurrent import advance_states
from sparkport.export.genai.stage import HostGraph, PipelineStage
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import GraphKey, Slice


def store(layout: PackageLayout, key: GraphKey, data: DataFile) -> PipelineStage:
    """Keep a step's entries, but for those of its padding. Of a draft, keep the rows of the accepted path."""
    g = HostGraph(f"store_{layout.label(key)}", data)
    path = g.input("path", "int64", ("accepted",)) if key.role == "draft" else None
    count = g.Size(path or g.input("tokens", "int64", ("count",)))
    scatter(g, layout, g.input("start", "int64", ()), count, new_entries(g, layout.caches, key), path)
    if layout.spec.hybrid:
        advance_states(g, layout, key, count)
    for cache in layout.caches:
        if cache.name.endswith(".recurrent_state") and key == layout.prompt:
            # genai finds a recurrent state by the convolution state that goes with it.
            name = cache.name.replace("recurrent", "conv")
            g.output(f"present.{name}", g.Identity(g.input(f"past.{name}", "float32", (1, 1, 1))), "float32", (1, 1, 1))
    return g.save([key])


def new_entries(g: HostGraph, caches: Sequence[Cache], key: GraphKey) -> list[ir.Value]:
    """Take as inputs what the slices computed for the step's tokens."""
    entries = []
    for cache in caches:
        [shape] = {port.shape for port in cache.part.graphs[key.name].outputs.values() if port.stage == cache.stage}
        new = g.input(of_step(cache.stage), cache.dtype, shape)
        # A rolling graph returns its whole window, with the new entry last.
        entries.append(new if shape[2] == key.tokens else g.Gather(new, [-1], axis=2))
    return entries


def cut_shared_entries(layout: PackageLayout, part: Slice, key: GraphKey, data: DataFile) -> Iterator[PipelineStage]:
    """Yield a stage that cuts the new K and V out of a rolled window, if the slice shares an earlier slice's."""
    g, names = HostGraph(f"shared_{part.name}_{layout.label(key)}", data), layout.names(part, key)
    shared = {name: port for name, port in layout.ports(part, key).items() if port.role == "shared"}
    if rolled := {name: port for name, port in shared.items() if layout.comes_rolled(port, key)}:
        for name, port in rolled.items():
            [cache] = (cache for cache in layout.caches if cache.stage == port.stage)
            window = g.input(of_step(port.stage), cache.dtype, cache.shape)
            g.output(names[name], g.Gather(window, [-1], axis=2), cache.dtype, port.shape)
        yield g.save([key])


def scatter(
    g: HostGraph,
    layout: PackageLayout,
    start: ir.Value,
    count: ir.Value,
    entries: Sequence[ir.Value],
    path: ir.Value | None = None,
) -> None:
    """Write `count` of each cache's `entries` [1, heads, rows, size] from position `start` on: the first, or a path."""
    places = {}
    for group, cache in {(cache.kind, cache.shape): cache for cache in layout.caches}.items():
        rows = g.Range(g.Max(g.Sub(count, layout.ring(cache.kind)), 0), count, 1)  # those that stay in the ring
        places[group] = g.Gather(path, rows) if path else rows, slot_indices(g, layout, cache, g.Add(rows, start))
    for cache, new in zip(layout.caches, entries, strict=True):
        rows, indices = places[cache.kind, cache.shape]
        written = g.ScatterND(g.input(cache.past, cache.dtype, cache.shape), indices, g.Gather(new, rows, axis=2))
        g.output(cache.present, written, cache.dtype, cache.shape)


def slot_indices(g: HostGraph, layout: PackageLayout, cache: Cache, positions: ir.Value) -> ir.Value:
    """Return where the entries of these positions lie in a cache, as indices [1, heads, positions, 3]."""
    slots = g.Add(g.Mod(positions, layout.ring(cache.kind)), layout.unused_slots(cache.kind))
    of_heads = np.arange(cache.shape[1]).reshape(1, -1, 1, 1) * np.array([0, 1, 0])
    return g.Add(g.Mul(g.Unsqueeze(slots, [1]), [0, 0, 1]), of_heads)
