"""Count the values that end at the edge of their range."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from sparkport.export.builder import MOVING_OPS, stage_of
from sparkport.export.graph import describe
from sparkport.export.ops import Form
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.backends.cpu.backend import CpuBackend, Loaded
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.graph import Graph


class ClipCounter(Backend):
    """A back end that runs graphs on another and counts the values that clip.

    On the CPU it sees every stage. Elsewhere it sees only the graphs' outputs, since taps would change the graph that
    is being judged.
    """

    def __init__(self, backend: Backend, bundle: Bundle) -> None:
        layers = (describe(bundle.spec, layer, Form.of(bundle.settings)) for layer in range(bundle.spec.layers + 1))
        # The edges of the others are ordinary values, and masked slots hold anything.
        self._counted = {name for stages in layers for name in stages if stages[name].range in ("observed", "cache")}
        self._backend, self.device, self.interactive = backend, backend.device, backend.interactive
        self.sees_every_stage = isinstance(backend, CpuBackend)
        self.clipped: Counter[str] = Counter()
        self.values = 0
        self._loaded: dict[Graph, tuple[dict[str, str], Loaded | None]] = {}

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        if graph not in self._loaded:
            self._loaded[graph] = self._load(graph)
        stages, tapped = self._loaded[graph]
        results = []
        for outputs in map(tapped.run, batch) if tapped else self._backend.run(graph, batch):
            for name, stage in stages.items():
                self._count(stage, outputs[name])
            results.append({name: codes for name, codes in outputs.items() if not name.startswith(("layer", "final"))})
        return results

    def release(self, graph: Graph) -> None:
        self._loaded.pop(graph, None)
        self._backend.release(graph)

    def close(self) -> None:
        self._loaded.clear()

    def _load(self, graph: Graph) -> tuple[dict[str, str], Loaded | None]:
        body = ir.load(graph.path).graph
        stages = {str(value.name): stage_of(value) for value in body.outputs if value.dtype != ir.DataType.FLOAT}
        if not isinstance(self._backend, CpuBackend):
            return stages, None
        taps = {str(value.name): stage_of(value) for value in _taps(body) if stage_of(value) in self._counted}
        return stages | taps, self._backend.load(graph, list(taps))

    def _count(self, stage: str, codes: Array) -> None:
        limits = np.iinfo(codes.dtype)
        self.values += codes.size
        if codes.min() == limits.min or codes.max() == limits.max:
            self.clipped[stage] += int(np.count_nonzero((codes == limits.min) | (codes == limits.max)))


def _taps(graph: ir.Graph) -> list[ir.Value]:
    taps = []
    for node in graph:
        producer = node.inputs[0].producer() if node.op_type == "QuantizeLinear" and node.inputs[0] else None
        if producer is None or producer.op_type in MOVING_OPS or node.outputs[0].is_graph_output():
            continue
        if str(node.outputs[0].name).startswith(("layer", "final")):
            taps.append(node.outputs[0])
    return taps
