"""Guess a tree of next tokens as the runtime's drafter does, but a whole level of the tree at a time.

What the text so far teaches is kept in a hash table of fixed size, so a guess costs the same at any position.
"""

from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from sparkport.export.genai.layout import PackageLayout
from sparkport.export.genai.speculative.protocol import DEPTH, Fields
from sparkport.export.genai.stage import HostGraph, Operand, PipelineStage
from sparkport.export.writer import DataFile
from sparkport.runtime.generate.draft_table import DraftTable
from sparkport.runtime.generate.drafting import BACKOFF_COUNTS

FOLLOWERS = 4
"""How many of the likeliest tokens are remembered at each position of an answer."""

_LONGEST, _BEAM, _PROMPT_TOKENS = max(BACKOFF_COUNTS), 8, 4096
# Below these chances a guess is dropped, and a node gets no children. They seldom count, and each level takes time.
_HOPELESS, _BARREN = 0.001, 0.02
_BUCKETS, _WAYS = 4093, 8
# A context's hash leaves its low bits free, for the position at which the context ended.
_POSITIONS = 1 << 21
_FACTORS = np.random.default_rng(0).integers(1, 1 << 19, (_LONGEST, len(BACKOFF_COUNTS))) * _POSITIONS
_FACTORS *= np.arange(_LONGEST, 0, -1)[:, None] <= np.array(list(BACKOFF_COUNTS))


class Learnt(NamedTuple):
    """The drafter's record of the text: each position's likely tokens with their shares, and the hash table."""

    followers: ir.Value
    shares: ir.Value
    places: ir.Value

    @classmethod
    def read(cls, g: HostGraph) -> Self:
        return cls(*(g.input(name, dtype, shape) for name, (dtype, shape) in _LEARNT.items()))

    @classmethod
    def of_prompt(cls, g: HostGraph, text: ir.Value) -> Self:
        """Start afresh, so that a request is drafted alike whatever came before it."""
        followers = g.Expand(g.Unsqueeze(text, [1]), [1, FOLLOWERS])
        known = g.cast(g.Greater(g.Range(0, g.Size(text), 1), 0), "float32")
        shares = g.Mul(g.Unsqueeze(known, [1]), np.eye(1, FOLLOWERS, dtype=np.float32))
        empty = g.Expand(0, [_BUCKETS * _WAYS])
        return cls(followers, shares, _entered(g, empty, text, g.Max(g.Sub(g.Size(text), _PROMPT_TOKENS), 0)))

    def write(self, g: HostGraph, text: ir.Value, followers: ir.Value, shares: ir.Value) -> None:
        """Add the `followers` and `shares` of the last tokens of `text`, and keep all for the next step."""
        known = g.Gather(g.Shape(self.shares), 0)
        grown = [g.Concat(old, new, axis=0) for old, new in ((self.followers, followers), (self.shares, shares))]
        for name, value in zip(_LEARNT, [*grown, _entered(g, self.places, text, known)], strict=True):
            dtype, shape = _LEARNT[name]
            g.output(f"next_{name}", value, dtype, [f"next_{size}" if size == "text" else size for size in shape])


_LEARNT: dict[str, tuple[str, tuple[int | str, ...]]] = {
    "followers": ("int64", ("text", FOLLOWERS)),
    "shares": ("float32", ("text", FOLLOWERS)),
    "places": ("int64", (_BUCKETS * _WAYS,)),
}


def guess(layout: PackageLayout, table: DraftTable, data: DataFile) -> PipelineStage:
    """Give the step's tokens, the first being genai's own. Each row's `edge` is its parent * vocab + its token."""
    g, width, vocab = HostGraph("guess", data), layout.token.tokens, layout.spec.vocab
    root = g.cast(g.Reshape(g.input("input_ids", "int32", (1, 1)), [1]), "int64")
    history = g.input("history", "int64", ("length",))
    g.output("start", start := g.Size(history), "int64", ())
    g.output("next_position", g.Add(start, 1), "int64", ())
    g.output("next_history", text := g.Concat(history, root, axis=0), "int64", ("next_length",))
    if width == 1:
        g.output("tokens", root, "int64", (1,))
        g.output("edges", g.Identity([-1]), "int64", (1,))
        return g.save([layout.token])
    fields, learnt = Fields(g), Learnt.read(g)
    learnt = learnt._replace(places=g.Reshape(learnt.places, [_BUCKETS, _WAYS]))
    *_, tokens, parents, chances = g.loop(
        g.Min(fields.whole("depth"), DEPTH),
        lambda body, **carried: _grow(body, table, learnt, layout, **carried),
        contexts=("int64", _contexts(g, text, g.Reshape(g.Size(text), [1]))),
        beam=("int64", [0]),
        tokens=("int64", g.Concat(root, [0] * (width - 1), axis=0)),
        parents=("int64", [0] * width),
        chances=("float32", np.eye(1, width, dtype=np.float32)[0]),
    )
    # A token is less likely than its parent, so the likeliest form a tree, with the parents first.
    chances, chosen = g.TopK(chances, [width], outputs=2)
    parents = g.Gather(g.ScatterElements(g.Mul(tokens, 0), chosen, np.arange(width)), g.Gather(parents, chosen))
    tokens, guessed, forced = g.Gather(tokens, chosen), g.Greater(chances, 0.0), fields.flag("forced")
    chain = g.Concat(root, g.cast(fields.tail(min(width - 1, DEPTH)), "int64"), [0] * (width - 1 - DEPTH), axis=0)
    g.output("tokens", tokens := g.Where(forced, chain, tokens), "int64", (width,))
    parents = g.Where(forced, np.maximum(np.arange(width) - 1, 0), parents)
    guessed = g.And(g.Or(guessed, forced), np.arange(width) > 0)
    g.output("edges", g.Where(guessed, g.Add(g.Mul(parents, vocab), tokens), -1), "int64", (width,))
    follows = g.Add(g.Gather(np.eye(width, dtype=np.float32), parents), np.eye(width, dtype=np.float32))
    for _ in range(DEPTH.bit_length()):
        follows = g.MatMul(follows, follows)
    g.output("follows", g.Greater(follows, 0.0), "bool", (width, width))
    return g.save([layout.token])


def _grow(
    g: HostGraph,
    table: DraftTable,
    learnt: Learnt,
    layout: PackageLayout,
    *,
    contexts: ir.Value,
    beam: ir.Value,
    tokens: ir.Value,
    parents: ir.Value,
    chances: ir.Value,
) -> list[ir.Value]:
    """Add the likeliest children of the nodes in `beam`. Those that make the tree so far are the next beam."""
    vocab, width = layout.spec.vocab, layout.token.tokens
    branches = 1 if layout.spec.hybrid else width - 1  # a recurrent state takes a chain
    followers, weights = _followers(g, table, learnt, contexts, g.Gather(chances, beam))
    edges = g.Add(followers, g.Mul(g.Reshape(g.Range(0, g.Size(beam), 1), [-1, 1, 1]), vocab))
    hopeful = g.Reshape(g.Greater(weights, _HOPELESS), [-1])
    # One edge of no weight keeps what follows from being empty.
    edges, _, inverse = g.Unique(g.Concat(g.Compress(edges, hopeful), [0], axis=0), outputs=3)
    weights = g.Concat(g.Compress(weights, hopeful), np.zeros(1, np.float32), axis=0)
    weights = g.ScatterElements(g.Expand(0.0, g.Shape(edges)), inverse, weights, reduction="add")
    weights, best = g.TopK(weights, g.Min(g.Shape(edges), branches), outputs=2)
    edges = g.Gather(edges, best)
    children, sources, known = g.Mod(edges, vocab), g.Div(edges, vocab), g.Size(tokens)
    chances = g.Concat(chances, weights, axis=0)
    least = g.Max(g.Gather(g.TopK(chances, [width], outputs=2)[0], -1), _BARREN)
    growing = g.Range(0, g.Min(g.ReduceSum(g.cast(g.Greater(weights, least), "int64"), keepdims=0), _BEAM), 1)
    contexts = g.Concat(g.Gather(g.Slice(contexts, [1], [_LONGEST], [1]), sources), g.Unsqueeze(children, [1]), axis=1)
    return [
        g.Greater(g.Size(growing), 0),
        g.Gather(contexts, growing),
        g.Add(growing, known),
        g.Concat(tokens, children, axis=0),
        g.Concat(parents, g.Gather(beam, sources), axis=0),
        chances,
    ]


def _followers(
    g: HostGraph, table: DraftTable, learnt: Learnt, contexts: ir.Value, chances: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Share each node's chance among its followers [nodes, sizes, many], backing off from long contexts to short."""
    hashes = g.MatMul(contexts, _FACTORS)
    stored_seen, stored_followers, stored_times = _stored(g, table, hashes)
    at = g.Sub(g.Gather(learnt.places, g.Mod(hashes, _BUCKETS)), g.Unsqueeze(hashes, [2]))
    found = g.And(g.Greater(at, 0), g.Less(at, _POSITIONS))
    at = g.Mul(at, g.cast(found, "int64"))  # position 0 has no shares
    backoff = np.array(list(BACKOFF_COUNTS.values()), np.float32)
    total = g.Add(g.Add(stored_seen, g.MatMul(g.cast(found, "float32"), np.ones(_WAYS, np.float32))), backoff)
    left = g.Exp(g.MatMul(g.Log(g.Div(backoff, total)), np.tri(len(backoff), k=-1, dtype=np.float32)))
    each = g.Unsqueeze(g.Div(g.Mul(left, g.Unsqueeze(chances, [1])), total), [2])
    followers, times = (
        g.Concat(stored, g.Reshape(g.Gather(seen, at), [0, 0, -1]), axis=2)
        for stored, seen in ((g.cast(stored_followers, "int64"), learnt.followers), (stored_times, learnt.shares))
    )
    return followers, g.Mul(times, each)


def _stored(g: HostGraph, table: DraftTable, hashes: ir.Value) -> list[ir.Value]:
    """Look contexts up in the bundle's table: the times that each was seen, its followers, and their times."""
    rows = {0: table.rows.get((), (0.0, {}))}
    for context, row in table.rows.items():
        rows.setdefault(int(np.dot(context, _FACTORS[_LONGEST - len(context) :, len(context)])), row)
    most = max(1, *(len(followers) for _, followers in rows.values()))
    seen = np.array([*(seen for seen, _ in rows.values()), 0], np.float32)
    tokens, times = np.zeros((len(seen), most), np.int32), np.zeros((len(seen), most), np.float32)
    for at, (_, followers) in enumerate(rows.values()):
        tokens[at, : len(followers)], times[at, : len(followers)] = list(followers), list(followers.values())
    found = g.LabelEncoder(
        hashes, domain="ai.onnx.ml", keys_int64s=list(rows), values_int64s=list(range(len(rows))), default_int64=-1
    )
    arrays = {"seen": seen, "tokens": tokens, "times": times}
    return [g.Gather(g.table(f"draft_{name}", array), found) for name, array in arrays.items()]


def _entered(g: HostGraph, places: ir.Value, text: ir.Value, first: ir.Value) -> ir.Value:
    """Enter the contexts of the positions from `first` on. A full bucket loses an older one."""
    positions = g.Range(first, g.Size(text), 1)
    hashes, positions = g.MatMul(_contexts(g, text, positions), _FACTORS), g.Unsqueeze(positions, [1])
    slots = g.Add(g.Mul(g.Mod(hashes, _BUCKETS), _WAYS), g.Mod(positions, _WAYS))
    return g.ScatterElements(places, g.Reshape(slots, [-1]), g.Reshape(g.Add(hashes, positions), [-1]))


def _contexts(g: HostGraph, text: ir.Value, positions: Operand) -> ir.Value:
    """Return the tokens [positions, longest] before each of these positions."""
    return g.Gather(text, g.Max(g.Add(g.Unsqueeze(positions, [1]), np.arange(-_LONGEST, 0)), 0))
