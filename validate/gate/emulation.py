"""Run graphs on QNN with the inputs that they had on the CPU, since QNN miscomputes some shapes without an error."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Encoding, Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.engine.teacher_forcing import forced_blocks
from sparkport.runtime.errors import BackendError
from sparkport.runtime.npu.chips import find_chip
from sparkport.validate.gate.record import EmulatorRow
from sparkport.validate.gate.routing import routed_layers
from sparkport.validate.metrics import snr_db

Chosen = Collection[tuple[Slice, GraphKey]]

# docs/gate.md has what sound graphs reach. Before HTP 73 a sound MatMul is further from the CPU's.
_LEAST_DB, _LEAST_DB_OF_OLD_CHIPS = 20.0, 15.0
_SINGLE_STEPS = 4


class Recorded(NamedTuple):
    """A graph's inputs and outputs on the CPU. It is `routed` if it chooses experts."""

    part: Slice
    key: GraphKey
    routed: bool
    runs: list[tuple[Tensors, Tensors]]


def choose_graphs(bundle: Bundle) -> list[tuple[Slice, GraphKey]]:
    """Choose few graphs, such that every slice runs once and so does every graph of each kind of slice."""
    kinds, chosen = defaultdict(list), {}
    for part in bundle.manifest.slices:
        layers = frozenset((bundle.spec.kinds[i], bundle.spec.sizes(i)) for i in part.layer_range)
        formats = frozenset((weight.bits, weight.block) for weight in part.quantised_weights.values())
        kinds[part.head, layers, formats, any(stage.endswith(".scores") for stage in part.bases)].append(part)
    keys = sorted(bundle.keys.values())
    for parts in kinds.values():
        for i in range(max(len(parts), len(keys))):  # the slices that are left over run their cheapest graph
            part, key = parts[i % len(parts)], keys[-1 - i] if i < len(keys) else keys[0]
            chosen[part.graphs[key.name].file] = part, key
    return list(chosen.values())


def every_graph(bundle: Bundle) -> list[tuple[Slice, GraphKey]]:
    return list(product(bundle.manifest.slices, bundle.keys.values()))


def record_runs(bundle: Bundle, tokens: Sequence[int], chosen: Chosen) -> list[Recorded]:
    """Take `tokens`, which fill the context, through the bundle on the CPU, and keep runs of the chosen graphs."""
    recorded = {
        bundle.graph(part, key): Recorded(part, key, bool(routed_layers(bundle, part.layer_range)), [])
        for part, key in chosen
    }
    with _Recorder(recorded) as cpu:
        for _ in forced_blocks(bundle, cpu, [tokens], _schedule):
            pass
    return [entry for entry in recorded.values() if entry.runs]


def emulate(bundle: Bundle, npu: Backend, recorded: Sequence[Recorded]) -> Iterator[EmulatorRow]:
    """Repeat the runs on `npu`, and compare every output. Stop at a graph that fails, since `npu` may have died."""
    least_db = _LEAST_DB if find_chip(str(npu.device.soc)).htp >= 73 else _LEAST_DB_OF_OLD_CHIPS
    for part, key, routed, runs in recorded:
        graph = bundle.graph(part, key)
        row = EmulatorRow(graph=graph.path.name, soc=str(npu.device.soc), least_db=least_db)
        try:
            results = npu.run(graph, [feeds for feeds, _ in runs])
            npu.release(graph)
        except BackendError as error:
            yield row.replace(error=str(error))
            return
        figures = {}
        for name, port in part.graphs[key.name].outputs.items():
            encoding = bundle.encoding(part, port.stage)
            pairs = [
                _values(encoding, ours[name], theirs[name]) for (_, ours), theirs in zip(runs, results, strict=True)
            ]
            # A near tie in routing can go the other way on the NPU, which moves single tokens a long way.
            figures[name] = _worst_db(pairs, spared=0.25 if routed else 0.0)
        output = min(figures, key=figures.__getitem__)
        yield row.replace(output=output, snr_db=round(figures[output], 1))


def _values(encoding: Encoding, ours: Array, theirs: Array) -> tuple[Array, Array]:
    """Decode both results. Neighbouring codes count as equal, since a token's 8-bit V may be one step in size."""
    if encoding.integer:
        theirs = np.where(np.abs(theirs.astype(np.int32) - ours) <= 1, ours, theirs)
    return encoding.decode(ours), encoding.decode(theirs)


def _worst_db(pairs: Sequence[tuple[Array, Array]], spared: float) -> float:
    """Return the SNR of the worst token, once the worst `spared` share of the tokens is left out."""
    rows = (zip(*(np.moveaxis(values, -2, 0) for values in pair), strict=True) for pair in pairs)
    figures = np.nan_to_num([snr_db(*token) for run in rows for token in run], nan=-200)
    return float(np.sort(figures)[int(spared * len(figures))])


def _schedule(bundle: Bundle, start: int, count: int) -> list[Step]:
    """Plan a step of each graph shortly before its context ends, where most of the cache is full and some is not."""
    first_key, widest = min(bundle.keys.values()), max(bundle.keys.values())
    steps, start = [Step(bundle, first_key, start, 1)], start + 1  # a first token can be huge, and runs alone
    for context in sorted({key.context for key in bundle.keys.values()}):
        keys = [key for key in sorted(bundle.keys.values(), reverse=True) if key.context == context]
        schedule = [key for key in keys for _ in range(_SINGLE_STEPS if key.tokens == 1 else 1)]
        end = context - context // 16
        share = max(1, (end - start - _SINGLE_STEPS) // len(keys))
        counts = [min(key.tokens, share) for key in schedule]
        first = max(start, end - sum(counts))
        for at in range(start, first, widest.tokens):
            steps.append(Step(bundle, widest, at, min(widest.tokens, first - at)))
        start = first
        for key, tokens in zip(schedule, counts, strict=True):
            if start + tokens <= context:
                steps.append(Step(bundle, key, start, tokens))
                start += tokens
    return steps


class _Recorder(CpuBackend):
    """A CPU back end that keeps each graph's last run, and for the cheap one-token graphs their first runs too."""

    def __init__(self, recorded: Mapping[Graph, Recorded]) -> None:
        super().__init__()
        self._recorded = recorded

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        [outputs] = super().run(graph, batch)
        if entry := self._recorded.get(graph):
            earlier = 0 if entry.key.tokens > 1 else _SINGLE_STEPS - 1 if entry.routed else 1
            entry.runs[earlier:] = [({name: values.copy() for name, values in batch[0].items()}, outputs)]
        return [outputs]
