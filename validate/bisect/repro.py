"""Save the smallest graph that shows a fault, with its inputs, for a bug report or a test."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.publishing import publishing
from sparkport.validate.bisect.findings import Fault
from sparkport.validate.bisect.measure import snr
from sparkport.validate.stages.graph_rung import GraphRung
from sparkport.validate.stages.subgraph import Subgraph
from sparkport.validate.stages.trace import Trace


@dataclass(frozen=True)
class _Failure:
    graph: Subgraph
    arrays: dict[str, Tensors]


def save_repro(
    folder: Path, rung: GraphRung, layer: int, x: Array, baseline: Trace, fault: Fault, limit: float
) -> bool:
    """Save the stage with as few earlier ones as the fault needs. Return False if no such graph fails."""
    codec, stage = rung.codec(layer), fault.stage
    key = rung.bundle.keys[fault.graph]
    steps = [step for step in rung.steps if step.key == key]

    def attempt(fed: Collection[str]) -> _Failure | None:
        graph, batch = rung.fed_graph(layer, x, baseline, [stage], key, fed)
        with rung.staged({key: graph}) as staged:
            results = rung.backend.run(staged[key], batch)
        names = rung.graphs(layer)[key].results[stage]
        errors = [
            snr(
                codec.rows(baseline[stage], step),
                codec.decode(stage, step, [outputs[name] for name in names], baseline),
            )
            for step, outputs in zip(steps, results, strict=True)
        ]
        worst = int(np.argmin(errors))
        shapes = [results[worst][name].shape for name in names]
        expected = dict(zip(names, codec.encode(stage, baseline, steps[worst], shapes), strict=True))
        arrays = {"inputs": batch[worst], "expected": expected, "found": results[worst]}
        return _Failure(graph, arrays) if errors[worst] < limit else None

    before = [name for name in _ancestors(rung.reads(layer), stage) if name in baseline]
    failure = attempt(before)
    if failure is None:
        fed: list[str] = []
        failure = attempt(fed)
        for name in before if failure else ():
            if smaller := attempt([*fed, name]):
                failure, fed = smaller, [*fed, name]
    if failure:
        with publishing(folder) as scratch:
            failure.graph.save(scratch / "graph.onnx")
            for file, arrays in failure.arrays.items():
                np.savez(scratch / f"{file}.npz", allow_pickle=False, **arrays)
    return failure is not None


def _ancestors(reads: dict[str, list[str]], stage: str) -> list[str]:
    needed = set(reads[stage])
    for name in reversed(reads):
        if name in needed:
            needed.update(reads[name])
    return [name for name in reads if name in needed]
