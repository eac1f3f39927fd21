"""Time a bundle on a back end: each graph by the device's own clock, and the whole model as a user meets it."""

import time
from typing import Literal

import numpy as np

from sparkport.runtime.backends.base import Backend, OpCost, Where
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.manifest import GraphKey, Role, Slice
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.state import SliceState, Step, plan_steps
from sparkport.runtime.progress import track
from sparkport.runtime.schema import Record

_PROMPT_TOKENS = 128


class GraphTimes(Record):
    slice: str
    graph: str
    role: Role
    tokens: int
    context: int
    runs: int
    load_seconds: float
    shared_binary: bool
    median_seconds: float
    p95_seconds: float
    ops: tuple[OpCost, ...]


class Benchmark(Record):
    """`rates_from` is `graphs` where the rates are sums of the graphs' medians, without the host's share."""

    format_version: int = 1
    model: str
    recipe: str
    random_weights: bool
    context: int
    backend: str
    where: Where
    soc: str | None
    qnn_version: str | None
    load_seconds: float
    rates_from: Literal["generation", "graphs"] | None = None
    prompt_tokens: int | None = None
    first_token_seconds: float | None = None
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    graphs: tuple[GraphTimes, ...]


def time_bundle(
    bundle: Bundle, backend: Backend, runs: int, prompt_tokens: int | None = None, ops: bool = False
) -> Benchmark:
    fixed, whole = int(bundle.manifest.first_token is not None), bundle.manifest.whole
    room = bundle.settings.context - fixed - 1
    if prompt_tokens is not None:
        bundle.require_whole()
        if not 1 <= prompt_tokens <= room:
            raise SparkportError(f"--prompt-tokens is {prompt_tokens}, and the context has room for {room}. Lower it.")
    wanted = [(part, bundle.keys[name]) for part in bundle.manifest.slices for name in part.graphs]
    if whole:
        backend.prepare(bundle)
    graphs = tuple(_time_graph(bundle, backend, part, key, runs, ops) for part, key in track(wanted, "Timing graphs"))
    # Each graph of a shared binary loads all of it, which generating does once.
    loads = {(graph.slice, None if graph.shared_binary else graph.graph): graph.load_seconds for graph in graphs}
    result = Benchmark(
        model=bundle.manifest.source.name,
        recipe=bundle.settings.recipe,
        random_weights=bundle.manifest.source.random,
        context=bundle.settings.context,
        **backend.device.model_dump(),
        load_seconds=sum(loads.values()),
        graphs=graphs,
    )
    if not whole or room < 1:
        return result
    prompt = prompt_tokens or min(_PROMPT_TOKENS, bundle.settings.chunk or 1, room)
    first, each = _generate(bundle, backend, prompt, runs) if backend.interactive else _add_up(bundle, graphs, prompt)
    return result.replace(
        rates_from="generation" if backend.interactive else "graphs",
        prompt_tokens=prompt,
        first_token_seconds=first,
        prefill_tokens_per_second=prompt / first,
        decode_tokens_per_second=1 / each,
    )


def _time_graph(bundle: Bundle, backend: Backend, part: Slice, key: GraphKey, runs: int, ops: bool) -> GraphTimes:
    timing = backend.timing(bundle.graph(part, key), _feeds(bundle, part, key), runs, ops)
    return GraphTimes(
        slice=part.name,
        graph=key.name,
        role=key.role,
        tokens=key.tokens,
        context=key.context,
        shared_binary=timing.shared,
        runs=len(timing.seconds),
        load_seconds=timing.load_seconds,
        median_seconds=float(np.median(timing.seconds)),
        p95_seconds=float(np.percentile(timing.seconds, 95)),
        ops=tuple(sorted(timing.ops, key=lambda op: -op.cost)),
    )


def _feeds(bundle: Bundle, part: Slice, key: GraphKey) -> Tensors:
    """Shapes are fixed, so the values and the position hardly change the time."""
    port, width = part.graphs[key.name].inputs["x"], key.tokens
    x = bundle.encoding(part, port.stage).encode(np.random.default_rng(0).normal(0, 0.1, port.shape))
    return SliceState(bundle, part).feeds(Step(bundle, key, max(0, key.context - width), width), x)


def _generate(bundle: Bundle, backend: Backend, prompt: int, runs: int) -> tuple[float, float]:
    """The median seconds to the first token, and for each token after it. The first round loads the graphs."""
    engine, tokens = backend.engine(bundle), np.random.default_rng(0).integers(bundle.spec.vocab, size=prompt).tolist()
    firsts, others = [], []
    for _ in track(range(1 + runs), "Generating"):
        engine.rewind(0)
        started = time.perf_counter()
        token = int(engine.forward(tokens).argmax())
        prefilled = time.perf_counter()
        engine.forward([token]).argmax()
        firsts.append(prefilled - started)
        others.append(time.perf_counter() - prefilled)
    return float(np.median(firsts[1:])), float(np.median(others[1:]))


def _add_up(bundle: Bundle, graphs: tuple[GraphTimes, ...], prompt: int) -> tuple[float, float]:
    """The same two figures from the graphs that generating would run: a head of its own sees only the last row."""
    median = {(graph.slice, graph.graph): graph.median_seconds for graph in graphs}
    slices, steps = bundle.manifest.slices, plan_steps(bundle, 0, prompt)
    body = sum(median[part.name, step.key.name] for part in slices if part.layer_range for step in steps)
    head = sum(median[part.name, "decode"] for part in slices if not part.layer_range)
    return body + head, sum(median[part.name, "decode"] for part in slices)
