"""The order of a client's stages, and those that begin a prompt."""

from collections.abc import Iterator

import numpy as np

from sparkport.export.genai.caches import scatter, store
from sparkport.export.genai.inputs import prepare
from sparkport.export.genai.layout import PackageLayout
from sparkport.export.genai.recurrent import resume
from sparkport.export.genai.scores import pick
from sparkport.export.genai.slices import body_stages, slice_stage
from sparkport.export.genai.speculative import archive
from sparkport.export.genai.speculative.accepting import accept
from sparkport.export.genai.speculative.opening import Opening
from sparkport.export.genai.speculative.protocol import REQUEST, SAID, Fields
from sparkport.export.genai.stage import HostGraph, PipelineStage
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import Manifest


def stages(
    layout: PackageLayout, manifest: Manifest, opening: Opening, guess: PipelineStage, data: DataFile
) -> Iterator[PipelineStage]:
    """Give the stages in the order in which they run. `guess` is the same in every context."""
    head, windows = layout.slices[-1], archive.windows_of(layout)
    yield _listen(layout, data)
    yield _begin(layout, opening, data)
    if opening.tokens:
        yield _restore(layout, opening, data)
    if windows:
        yield archive.recall(layout, data)
    if layout.spec.hybrid:
        yield resume(layout, data)
    yield guess
    yield from (prepare(layout, key, manifest, data) for key in layout.keys)
    yield from body_stages(layout, data)
    yield store(layout, layout.prompt, data)
    if windows:
        yield archive.remember(layout, data)
    yield pick(layout, data)
    yield from (slice_stage(layout, head, key) for key in layout.keys_of(head))
    yield from (accept(layout, key, manifest, data) for key in layout.keys)
    yield store(layout, layout.token, data)


def _listen(layout: PackageLayout, data: DataFile) -> PipelineStage:
    """Take the client's buffers. genai writes an output into such a buffer only if some stage has it as an input."""
    g = HostGraph("listen", data)
    g.input("said", "int32", (SAID,))
    g.output("options", g.Identity(g.input("request", "float64", (REQUEST,))), "float64", (REQUEST,))
    return g.save(layout.keys)


def _begin(layout: PackageLayout, opening: Opening, data: DataFile) -> PipelineStage:
    """Add a chunk to the `history` of tokens in the cache. A turn's first chunk follows those that the client keeps."""
    g = HostGraph("begin", data)
    ids = g.cast(g.Reshape(g.input("input_ids", "int32", (1, "tokens")), [-1]), "int64")
    fields, history = Fields(g), g.state("history", np.zeros(0, np.int64))
    opens = g.Not(g.Equal(fields.whole("turn"), g.input("turn", "int64", (), default=np.array(-1))))
    start = g.Where(opens, fields.whole("keep"), g.Size(history))
    restored = g.Where(g.And(opens, fields.flag("stored")), start, 0)
    stored = g.Slice(np.array(opening.tokens, np.int64), [0], g.Reshape(restored, [1]))
    earlier = g.Slice(history, g.Reshape(restored, [1]), g.Reshape(start, [1]))
    tokens = g.Compress(ids, g.Not(g.Equal(ids, layout.spec.vocab)), axis=0)
    g.output("next_history", text := g.Concat(stored, earlier, tokens, axis=0), "int64", ("next_length",))
    g.output("tokens", tokens, "int64", ("count",))
    previous = g.Where(g.Greater(restored, 0), start, g.Size(history))
    scalars = {"start": start, "restored": restored, "previous_length": previous}
    for name, value in (scalars | {"next_position": g.Size(text), "next_turn": fields.whole("turn")}).items():
        g.output(name, value, "int64", ())
    return g.save([layout.prompt])


def _restore(layout: PackageLayout, opening: Opening, data: DataFile) -> PipelineStage:
    """Fill the caches with the entries of so many tokens of the stored opening, which is usually none."""
    g = HostGraph(f"restore_{layout.label(layout.prompt)}", data)
    count = g.input("restored", "int64", ())
    entries = {cache: g.table(f"opening.{cache.stage}", opening.entries[cache.stage]) for cache in layout.caches}
    scatter(g, layout, g.Identity(0), count, list(entries.values()))
    if windows := archive.windows_of(layout):
        kept = archive.Archive(g, layout)
        positions = g.Range(first := g.Max(g.Sub(count, kept.length), 0), count, 1)
        kept.write(positions, [g.Gather(entries[cache], positions, axis=2) for cache in windows])
        span, restores = archive.span(g), g.Greater(count, 0)
        archive.keep_span(g, *(g.Where(restores, new, old) for new, old in zip((first, count), span, strict=True)))
    return g.save([layout.prompt])
