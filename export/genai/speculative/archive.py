"""The entries that sliding windows have dropped, so that a prompt can take a sequence back past a window's wrap.

Only prompts write to the archive, so an answer of any length leaves its prompt within reach. genai allocates it, as
the keys and values of one more layer. The state `span` holds the first position in it, and the one after the last.
"""

from collections.abc import Iterator, Sequence
from math import ceil, gcd

import numpy as np
import onnx_ir as ir

from sparkport.export.genai.caches import new_entries, slot_indices
from sparkport.export.genai.layout import Cache, PackageLayout
from sparkport.export.genai.recurrent import snapshot_length
from sparkport.export.genai.stage import HostGraph, PipelineStage
from sparkport.export.writer import DataFile

REACH = 1024
"""How many tokens of the latest prompt can be taken back."""


def windows_of(layout: PackageLayout) -> list[Cache]:
    """Return the caches in which a new entry can take the place of an old one."""
    return [cache for cache in layout.caches if layout.ring(cache.kind) < layout.context]


class Archive:
    """A ring with a vector for each position: the keys of all windows in one buffer, and their values in another."""

    def __init__(self, g: HostGraph, layout: PackageLayout) -> None:
        self._g, self._layout, windows = g, layout, windows_of(layout)
        self._sides, self._dtype = (windows[0::2], windows[1::2]), windows[0].dtype
        self.window = layout.ring("sw")
        self.length = min(layout.context, self.window + max(REACH, layout.prompt.tokens))
        # genai wants all keys to have one length, so the vectors are cut into rows that fill a buffer of that length.
        self._sizes = [cache.shape[1] * cache.shape[3] for cache in self._sides[0]]
        slots = next(cache.shape[2] for cache in layout.caches if cache.name.endswith(".key"))
        size = gcd(*(cache.shape[3] for cache in windows))
        self._rows = sum(self._sizes) // size
        self._shape = (1, ceil(self.length * self._rows / slots), slots, size)
        self._names = [f"{layout.spec.layers}.{side}" for side in ("key", "value")]
        self._buffers = [g.input(f"past.{name}", self._dtype, self._shape) for name in self._names]

    def write(self, positions: ir.Value, entries: Sequence[ir.Value]) -> None:
        """Enter each window's `entries` [1, heads, positions, size]. A graph may do so once."""
        g, indices = self._g, self._indices(positions)
        for side, name in enumerate(self._names):
            pairs = zip(entries[side::2], self._sizes, strict=True)
            vectors = [g.Reshape(g.Transpose(new, perm=[0, 2, 1, 3]), [-1, size]) for new, size in pairs]
            rows = g.Reshape(g.Concat(*vectors, axis=1), [-1, self._shape[3]])
            self._buffers[side] = g.ScatterND(self._buffers[side], indices, rows)
            g.output(f"present.{name}", self._buffers[side], self._dtype, self._shape)

    def read(self, positions: ir.Value) -> Iterator[tuple[Cache, ir.Value]]:
        g, indices = self._g, self._indices(positions)
        for buffer, windows in zip(self._buffers, self._sides, strict=True):
            vectors = g.Reshape(g.GatherND(buffer, indices), [-1, sum(self._sizes)])
            for cache, size, end in zip(windows, self._sizes, np.cumsum(self._sizes).tolist(), strict=True):
                own = g.Reshape(g.Slice(vectors, [end - size], [end], [1]), [1, -1, cache.shape[1], cache.shape[3]])
                yield cache, g.Transpose(own, perm=[0, 2, 1, 3])

    def _indices(self, positions: ir.Value) -> ir.Value:
        g, slots = self._g, self._shape[2]
        first = g.Unsqueeze(g.Mul(g.Mod(positions, self.length), self._rows), [1])
        rows = g.Reshape(g.Add(first, np.arange(self._rows)), [-1, 1])
        return g.Add(g.Mul(g.Div(rows, slots), [0, 1, 0]), g.Mul(g.Mod(rows, slots), [0, 0, 1]))


def recall(layout: PackageLayout, data: DataFile) -> PipelineStage:
    """Build the stage that archives what a prompt keeps of the last answer, and restores the windows to its start."""
    g = HostGraph(f"recall_{layout.label(layout.prompt)}", data)
    archive, (first, last), start = Archive(g, layout), span(g), g.input("start", "int64", ())
    oldest = g.Sub(g.input("previous_length", "int64", ()), archive.window)
    held = {cache: g.input(cache.past, cache.dtype, cache.shape) for cache in windows_of(layout)}
    answer = g.Range(g.Max(last, oldest), start, 1)
    archive.write(answer, [g.GatherND(past, slot_indices(g, layout, c, answer)) for c, past in held.items()])
    dropped = g.Range(g.Max(g.Sub(start, archive.window), 0), g.Min(start, oldest), 1)
    for cache, entries in archive.read(dropped):
        written = g.ScatterND(held[cache], slot_indices(g, layout, cache, dropped), entries)
        g.output(cache.present, written, cache.dtype, cache.shape)
    after_gap = g.And(g.Greater(start, last), g.Greater(oldest, last))
    keep_span(g, g.Where(after_gap, oldest, g.Min(first, start)), start)
    return g.save([layout.prompt])


def remember(layout: PackageLayout, data: DataFile) -> PipelineStage:
    """Build the stage that archives the entries of a prompt's chunk."""
    g = HostGraph(f"remember_{layout.label(layout.prompt)}", data)
    archive, (first, start) = Archive(g, layout), span(g)
    rows = g.Range(0, count := g.Size(g.input("tokens", "int64", ("count",))), 1)
    entries = new_entries(g, windows_of(layout), layout.prompt)
    archive.write(g.Add(rows, start), [g.Gather(new, rows, axis=2) for new in entries])
    end = g.Add(start, count)
    keep_span(g, g.Max(first, g.Sub(end, archive.length)), end)
    return g.save([layout.prompt])


def reach(g: HostGraph, layout: PackageLayout, length: ir.Value) -> ir.Value:
    """Return the least and the most tokens that a sequence of `length` [1] can be taken back to."""
    if layout.spec.hybrid:
        return g.Expand(snapshot_length(g), [2])
    if not windows_of(layout):
        return g.Concat([0], length, axis=0)
    (first, last), window = span(g), layout.ring("sw")
    earliest = g.Where(g.Greater(first, [0]), g.Add(first, window), 0)
    return g.Concat(earliest, g.Where(g.Greater(g.Sub(length, window), last), last, length), axis=0)


def keep_span(g: HostGraph, first: ir.Value, last: ir.Value) -> None:
    g.output("next_span", g.Add(g.Mul(first, [1, 0]), g.Mul(last, [0, 1])), "int64", (2,))


def span(g: HostGraph) -> tuple[ir.Value, ir.Value]:
    both = g.input("span", "int64", (2,), default=np.zeros(2, np.int64))
    return g.Gather(both, 0), g.Gather(both, 1)
