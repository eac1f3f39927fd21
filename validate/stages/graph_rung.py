"""A bundle's graphs as a rung: whole slices, single layers, tapped layers, or every stage on its own."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.bundle.signature import input_stage
from sparkport.runtime.engine.driver import Pass, feeds
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.engine.teacher_forcing import Schedule, walk
from sparkport.runtime.state.extra_inputs import ExtraInputs
from sparkport.runtime.state.slice_state import SliceState
from sparkport.validate.stages.codec import Codec
from sparkport.validate.stages.cutting import FED, LayerGraph, LayerGraphs
from sparkport.validate.stages.subgraph import Subgraph
from sparkport.validate.stages.trace import Trace


class GraphRung:
    def __init__(
        self, layers: LayerGraphs, backend: Backend, tokens: Sequence[int], schedule: Schedule, extras: ExtraInputs
    ) -> None:
        self._extras = extras
        self._layers, self.backend, self.device, self.tokens = layers, backend, backend.device, tokens
        self.bundle = bundle = layers.bundle
        self._opening = layers.opener(tokens)
        self.origin = self._opening.tokens
        self.steps = schedule(bundle, self.origin, len(tokens) - self.origin)
        self.keys = list(dict.fromkeys(step.key for step in self.steps))

    def embed(self) -> Array:
        return self.bundle.embed(self.tokens[self.origin :])

    def through(self, part: Slice, x: Array) -> Array:
        """Run `x` through the layers of `part`, which may belong to a bundle that is cut at other layers."""
        if own := next(
            (p for p in self.bundle.manifest.slices if (p.layers, p.head) == (part.layers, part.head)), None
        ):
            return self.run_slice(own, [x])[0]
        for layer in [*part.layer_range, *[self.bundle.spec.layers] * part.head]:
            [x] = self.run_layer(layer, [x])
        return x

    def run_slice(self, part: Slice, inputs: Sequence[Array]) -> list[Array]:
        """Run a slice through the bundle's own graphs, context binaries included."""
        graphs = {key: self.bundle.graph(part, key) for key in self.keys}
        try:
            return [self._output(part, run) for run in self._walk(part, graphs, inputs)]
        finally:
            for graph in graphs.values():
                self.backend.release(graph)

    def run_layer(self, layer: int, inputs: Sequence[Array]) -> list[Array]:
        """Run one layer, without taps."""
        part = self.codec(layer).part
        with self.staged({key: whole.graph for key, whole in self.graphs(layer).items()}) as graphs:
            return [self._output(part, run) for run in self._walk(part, graphs, inputs)]

    def trace(self, layer: int, x: Array, stages: Collection[str] | None = None) -> Trace:
        codec, wholes = self.codec(layer), self.graphs(layer)
        wanted = [stage for stage in self.reads(layer) if stages is None or stage in stages]
        ports = self.bundle.signature(codec.part).outputs
        entries = [name for name, port in ports.items() if port.stage in wanted]
        cuts = {key: whole.cut(wanted, ports=entries) for key, whole in wholes.items()}
        with self.staged(cuts) as graphs:
            [run] = self._walk(codec.part, graphs, [x], cuts[self.keys[0]].inputs)
        return self._decode(layer, wanted, run, {})

    def isolate(self, layer: int, x: Array, baseline: Trace) -> Trace:
        """Compute each stage from the `baseline` values of those that it reads. All steps go as one batch."""
        wanted = [stage for stage in self.reads(layer) if stage in baseline]
        run: list[Tensors] = []
        for key in self.keys:
            cut, batch = self.fed_graph(layer, x, baseline, wanted, key, wanted)
            with self.staged({key: cut}) as graphs:
                run += self.backend.run(graphs[key], batch)
        return self._decode(layer, wanted, run, baseline)

    def fed_graph(
        self, layer: int, x: Array, baseline: Trace, stages: Collection[str], key: GraphKey, fed: Collection[str]
    ) -> tuple[Subgraph, list[Tensors]]:
        """Return a graph of `stages` that takes the stages `fed` as inputs, and its inputs at each step of `key`."""
        codec, whole = self.codec(layer), self.graphs(layer)[key]
        graph = whole.cut(stages, fed)
        codes, batch = self._codes(codec.part, x), []
        for step in (step for step in self.steps if step.key == key):
            inputs = feeds(Pass(self._state_before(codec.part, baseline, step), step, self._rows(codes, step)))
            for stage in fed:
                if any(name + FED in graph.inputs for name in whole.results[stage]):
                    pieces = codec.encode(
                        stage, baseline, step, [whole.graph.shape(name) for name in whole.results[stage]]
                    )
                    inputs |= {name + FED: codes for name, codes in zip(whole.results[stage], pieces, strict=True)}
            batch.append({name: inputs[name] for name in graph.inputs})
        return graph, batch

    def reads(self, layer: int) -> dict[str, list[str]]:
        """Return the layer's stages in order, and the stages that each is computed from."""
        graphs = self.graphs(layer).values()  # a very long context's never has all its scores in one tensor
        return min((graph.reads for graph in graphs), key=len)

    def codec(self, layer: int) -> Codec:
        return Codec(self.bundle, self._layers.lone_slice(layer), self._layers.stages(layer), len(self.tokens))

    def graphs(self, layer: int) -> dict[GraphKey, LayerGraph]:
        return {key: self._layers.graph(layer, key) for key in self.keys}

    def _walk(
        self, part: Slice, graphs: dict[GraphKey, Graph], inputs: Sequence[Array], taken: Collection[str] | None = None
    ) -> list[list[Tensors]]:
        """Return the outputs of each step for each input, with the cache kept as the runtime keeps it."""

        def run(step: Step, batch: list[Tensors]) -> list[Tensors]:
            return self.backend.run(graphs[step.key], [{name: each[name] for name in taken or each} for each in batch])

        runs: list[list[Tensors]] = [[] for _ in inputs]
        states = [SliceState(self.bundle, part, self._extras).load(self._opening.entries) for _ in inputs]
        for i, _, outputs in walk(states, self.steps, [self._codes(part, x) for x in inputs], run):
            runs[i].append(outputs)
        return runs

    def _state_before(self, part: Slice, baseline: Trace, step: Step) -> SliceState:
        """Return the state that the `baseline` stages of the earlier positions would have left."""
        state, count = SliceState(self.bundle, part, self._extras), step.start - self.origin
        entries = Tensors()
        for stage in (stage for each in state.states for stage in each.stages):
            past = baseline[stage][..., :count, :] if stage in baseline else self._extras.get(stage, self.origin, count)
            entries[stage] = np.concatenate([self._opening.entries.get(stage, past[..., :0, :]), past], axis=-2)
        return state.load(entries)

    def _codes(self, part: Slice, x: Array) -> Array:
        return self.bundle.to_graph(part, input_stage(part.layers[0]), x)[None]

    def _rows(self, codes: Array, step: Step) -> Array:
        return codes[:, step.start - self.origin :][:, : step.count]

    def _output(self, part: Slice, run: list[Tensors]) -> Array:
        name, port = next(iter(self.bundle.signature(part).outputs.items()))
        rows = [
            outputs[name].reshape(step.width, -1)[: step.count] for step, outputs in zip(self.steps, run, strict=True)
        ]
        return np.concatenate([self.bundle.to_checkpoint(part, port.stage, codes) for codes in rows])

    def _decode(self, layer: int, stages: Sequence[str], run: list[Tensors], baseline: Trace) -> Trace:
        codec, wholes, trace = self.codec(layer), self.graphs(layer), Trace()
        for stage in stages:
            pieces = [
                codec.decode(
                    stage, step, [outputs[name] for name in wholes[step.key].results[stage]], baseline or trace
                )
                for step, outputs in zip(self.steps, run, strict=True)
            ]
            trace[stage] = np.concatenate(pieces, axis=-2)
        return trace

    @contextmanager
    def staged(self, graphs: dict[GraphKey, Subgraph]) -> Iterator[dict[GraphKey, Graph]]:
        with tempfile.TemporaryDirectory(prefix="sparkport-") as folder, ExitStack() as loaded:
            staged = {key: graph.save(Path(folder, f"{key.name}.onnx")) for key, graph in graphs.items()}
            for graph in staged.values():
                loaded.callback(self.backend.release, graph)
            yield staged
