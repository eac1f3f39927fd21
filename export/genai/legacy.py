"""What only bundles of formats 1 and 2 need: their stored first token, and the refusal of any other opening.

For a bundle without such a token, each function here changes nothing.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from sparkport.export.genai.caches import scatter
from sparkport.export.genai.layout import PackageLayout
from sparkport.export.genai.stage import HostGraph, PipelineStage
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import Manifest
from sparkport.runtime.legacy.opening import refused_opening, stored_entries

_BAD_FIRST, _BAD_SECOND = -2, -3


def skip_first(g: HostGraph, manifest: Manifest, tokens: ir.Value, start: ir.Value, end: ir.Value) -> list[ir.Value]:
    """Return the tokens to run, their start and their end, which is one of `refusals` for a wrong opening."""
    if (first := manifest.first_token) is None:
        return [tokens, start, end]
    positions, vocab = g.Range(start, end, 1), manifest.spec.vocab
    if seconds := manifest.second_tokens:
        may_follow = np.full(vocab, seconds.only is None)
        may_follow[list(seconds.only or ())], may_follow[list(seconds.clipping)] = True, False
        allowed = g.Gather(g.table("may_follow", may_follow), g.Mod(tokens, vocab))
        end = g.Where(g.any(g.And(g.Equal(positions, 1), g.Not(allowed))), _BAD_SECOND, end)
    end = g.Where(g.any(g.And(g.Equal(positions, 0), g.Not(g.Equal(tokens, first)))), _BAD_FIRST, end)
    g.output("opens", g.cast(g.Equal(start, 0), "int64"), "int64", ())
    return [g.Compress(tokens, g.Greater(positions, 0), axis=0), g.Max(start, 1), end]


def refusals(manifest: Manifest) -> dict[int, str]:
    if (first := manifest.first_token) is None:
        return {}
    return {mark: refused_opening(first, second=mark == _BAD_SECOND) for mark in (_BAD_FIRST, _BAD_SECOND)}


def seed(layout: PackageLayout, data: DataFile) -> Iterator[PipelineStage]:
    """Put the stored first token's entries at position 0, when a sequence opens."""
    g, bundle = HostGraph("seed", data), layout.bundle
    if bundle.manifest.first_token is not None:
        codes = (bundle.to_graph(c.part, c.stage, stored_entries(bundle, c.part)[c.stage][None]) for c in layout.caches)
        entries = [g.table(f"first.{cache.stage}", values) for cache, values in zip(layout.caches, codes, strict=True)]
        scatter(g, layout, g.Identity(0), g.input("opens", "int64", ()), entries)
        yield g.save([layout.prompt])


def first_scores(g: HostGraph, layout: PackageLayout, scores: ir.Value) -> ir.Value:
    """Return the stored logits in place of `scores` if no token was run, as when the first token came alone."""
    if layout.bundle.manifest.first_token is None:
        return scores
    stored = g.table("first_logits", layout.bundle.table(layout.slices[-1], "first_logits"))
    return g.Where(g.Equal(g.Size(g.input("tokens", "int64", ("count",))), 0), stored, scores)
