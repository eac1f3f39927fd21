"""The stages that write the KV cache, in place: genai gives a `present` output the buffer of its `past` input."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from sparkport.export.genai.layout import Cache, Layout, of_step
from sparkport.export.genai.stage import HostGraph, Stage
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.engine.state import stored_entries


def seed(layout: Layout, data: DataFile) -> Stage:
    """Put the stored first token at position 0, when a sequence opens."""
    g, bundle = HostGraph("seed", data), layout.bundle

    def entries(cache: Cache) -> tuple[ir.Value, int]:
        values = stored_entries(bundle, cache.part)[cache.stage][None]
        return g.table(f"first.{cache.stage}", bundle.to_graph(cache.part, cache.stage, values)), 0

    _scatter(g, layout, g.Identity(0), g.cast(g.input("opens", "bool", ()), "int64"), entries)
    return g.save([layout.prompt])


def store(layout: Layout, key: GraphKey, data: DataFile) -> Stage:
    """Keep a step's entries, but for those of its padding."""
    g = HostGraph(f"store_{key.role}", data)

    def entries(cache: Cache) -> tuple[ir.Value, int]:
        [shape] = {port.shape for port in cache.part.graphs[key.name].outputs.values() if port.stage == cache.stage}
        # A rolling graph returns its whole window, with the new entry last.
        return g.input(of_step(cache.stage), _dtype(layout, cache), shape), shape[2] - key.tokens

    _scatter(g, layout, g.input("start", "int64", ()), g.Size(g.input("tokens", "int64", ("count",))), entries)
    for cache in layout.caches:
        if cache.name.endswith(".recurrent_state") and key == layout.prompt:
            # genai finds a recurrent state by the convolution state that goes with it.
            name = cache.name.replace("recurrent", "conv")
            g.output(f"present.{name}", g.Identity(g.input(f"past.{name}", "float32", (1, 1, 1))), "float32", (1, 1, 1))
    return g.save([key])


def lend(layout: Layout, part: Slice, key: GraphKey, data: DataFile) -> Iterator[Stage]:
    """Where the slice reads an earlier one's new entry, and that comes in a whole window, a stage that cuts it out."""
    g, names = HostGraph(f"lend_{part.name}_{key.role}", data), layout.names(part, key)
    given = {name: port for name, port in layout.ports(part, key).items() if "_given_" in name}
    if rolled := {name: port for name, port in given.items() if layout.comes_rolled(port, key)}:
        for name, port in rolled.items():
            [cache] = (cache for cache in layout.caches if cache.stage == port.stage)
            window = g.input(of_step(port.stage), dtype := _dtype(layout, cache), cache.shape)
            g.output(names[name], g.Gather(window, [-1], axis=2), dtype, port.shape)
        yield g.save([key])


def _scatter(
    g: HostGraph, layout: Layout, start: ir.Value, count: ir.Value, entries: Callable[[Cache], tuple[ir.Value, int]]
) -> None:
    """`entries` gives a cache's new entries [1, heads, rows, size], and the row of the one at position `start`."""
    places: dict[object, tuple[ir.Value, ir.Value]] = {}
    for cache in layout.caches:
        (new, first_row), dtype = entries(cache), _dtype(layout, cache)
        if (alike := (cache.kind, cache.shape)) not in places:
            rows, indices = _place(g, layout, cache, start, count)
            places[alike] = g.Add(rows, first_row), indices
        rows, indices = places[alike]
        written = g.ScatterND(g.input(cache.past, dtype, cache.shape), indices, g.Gather(new, rows, axis=2))
        g.output(cache.present, written, dtype, cache.shape)


def _place(g: HostGraph, layout: Layout, cache: Cache, start: ir.Value, count: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The step's rows that stay in the ring, and their indices [1, heads, rows, 3] there."""
    ring, heads = layout.ring(cache.kind), cache.shape[1]
    rows = g.Range(g.Max(g.Sub(count, ring), 0), count, 1)
    slots = g.Add(g.Mod(g.Add(rows, start), ring), layout.unused_slots(cache.kind))
    of_heads = np.arange(heads).reshape(1, heads, 1, 1) * np.array([0, 1, 0])
    return rows, g.Add(g.Mul(g.Unsqueeze(slots, [1]), [0, 0, 1]), of_heads)


def _dtype(layout: Layout, cache: Cache) -> str:
    return layout.bundle.encoding(cache.part, cache.stage).dtype
