"""Time a bundle on a back end: each graph by the device's own clock, and the whole model as a user meets it."""

import time
from typing import Literal, NamedTuple

import numpy as np

from sparkport.runtime.backends.base import Backend, OpCost, Where
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.manifest import GraphKey, Role, Slice
from sparkport.runtime.engine.steps import plan_steps
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import track
from sparkport.runtime.schema import Record

PROMPT_TOKENS = 128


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
    """The times of a bundle. `rates_from` is `graphs` where the rates add up the graphs' medians without the host."""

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
    tokens_per_pass: float | None = None
    """The tokens that a pass gives. Only a package has this, since its rate includes speculation."""
    copied_bytes_per_token: int | None = None
    graphs: tuple[GraphTimes, ...]


class _Rates(NamedTuple):
    """The seconds to the first token, and for each token after it."""

    first_token: float
    each_token: float
    copied_bytes: int | None = None


def time_bundle(
    bundle: Bundle, backend: Backend, runs: int, prompt_tokens: int | None = None, ops: bool = False
) -> Benchmark:
    whole, room = bundle.manifest.whole, bundle.settings.context - 1
    if prompt_tokens is not None:
        bundle.require_whole()
        if not 1 <= prompt_tokens <= room:
            raise SparkportError(f"--prompt-tokens is {prompt_tokens}, and the context has room for {room}. Lower it.")
    # A head has one graph for all contexts, which is timed under the longest's name.
    slices, keys = bundle.manifest.slices, bundle.keys.values()
    wanted = {part.graphs[key.name].file: (part, key) for part in slices for key in keys}.values()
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
    prompt = prompt_tokens or min(PROMPT_TOKENS, bundle.settings.chunk or 1, room)
    rates = _generate(bundle, backend, prompt, runs) if backend.interactive else _add_up(bundle, graphs, prompt)
    return result.replace(
        rates_from="generation" if backend.interactive else "graphs",
        prompt_tokens=prompt,
        first_token_seconds=rates.first_token,
        prefill_tokens_per_second=prompt / rates.first_token,
        decode_tokens_per_second=1 / rates.each_token,
        copied_bytes_per_token=rates.copied_bytes,
    )


def _time_graph(bundle: Bundle, backend: Backend, part: Slice, key: GraphKey, runs: int, ops: bool) -> GraphTimes:
    caches = [name for name, port in bundle.signature(part, key).inputs.items() if port.role in ("cache", "state")]
    timing = backend.timing(bundle.graph(part, key), _feeds(bundle, part, key), runs, ops, caches)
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
    """Return random inputs for a graph. Shapes are fixed, so the values and the position hardly change the time."""
    feeds, rng = {}, np.random.default_rng(0)
    for name, port in part.graphs[key.name].inputs.items():
        row = bundle.encoding(part, port.stage).encode(rng.normal(0, 0.1, port.shape[-1]))
        feeds[name] = np.broadcast_to(row, port.shape).copy()
    return feeds


def _generate(bundle: Bundle, backend: Backend, prompt: int, runs: int) -> _Rates:
    """Time generation and return the medians. The first round loads the graphs, and is not counted."""
    engine, tokens = backend.engine(bundle), np.random.default_rng(0).integers(bundle.spec.vocab, size=prompt).tolist()
    firsts, others = [], []
    for _ in track(range(1 + runs), "Generating"):
        engine.rewind(0)
        started = time.perf_counter()
        token = int(engine.forward(tokens).argmax())
        firsts.append(time.perf_counter() - started)
        before, started = backend.copied_bytes(), time.perf_counter()
        engine.forward([token]).argmax()
        others.append(time.perf_counter() - started)
    copied = None if (after := backend.copied_bytes()) is None or before is None else after - before
    return _Rates(float(np.median(firsts[1:])), float(np.median(others[1:])), copied)


def _add_up(bundle: Bundle, graphs: tuple[GraphTimes, ...], prompt: int) -> _Rates:
    """Compute the rates from the times of the graphs that generating would run. A separate head sees only one row."""
    median, slices = {(graph.slice, graph.graph): graph.median_seconds for graph in graphs}, bundle.manifest.slices

    def seconds(start: int, count: int) -> float:
        steps = plan_steps(bundle, start, count)
        body = sum(median[part.name, step.key.name] for part in slices if part.layer_range for step in steps)
        return body + sum(median[part.name, "decode"] for part in slices if not part.layer_range)

    return _Rates(seconds(0, prompt), seconds(prompt, 1))
