"""Cut a slice's graph into layers, and a layer into stages. Order and dependencies come from the graph itself."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, lru_cache, partial

from sparkport.export.description import Description
from sparkport.export.graph import describe
from sparkport.export.ops import Form
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.bundle.signature import Signature
from sparkport.runtime.legacy.opening import Opener
from sparkport.validate.stages.subgraph import Subgraph

FED = "@fed"


@dataclass(frozen=True)
class LayerGraph:
    """One layer or the head, with the ports of a slice that holds nothing else."""

    graph: Subgraph
    results: dict[str, list[str]]
    """The tensor, or the pieces, of each stage, in the order in which they are computed."""
    reads: dict[str, list[str]]

    def cut(self, stages: Collection[str], fed: Collection[str] = (), ports: Collection[str] = ()) -> Subgraph:
        """Return a graph of `stages`, the outputs `ports` and what they need.

        A stage in `fed` is read from an input.
        """
        outputs = [*(name for stage in stages for name in self.results[stage]), *ports]
        return self.graph.between(
            {name: name + FED for stage in fed for name in self.results[stage]}, {name: name for name in outputs}
        )


class LayerGraphs:
    """A bundle's layers. The head counts as the layer after the model's last."""

    def __init__(self, bundle: Bundle) -> None:
        bundle.require_weights()
        self.bundle, self.opener = bundle, Opener(bundle)
        self.graph = lru_cache(len(bundle.keys))(self._graph)
        self._loaded = lru_cache(len(bundle.keys))(Subgraph.load)
        self.stages = cache(partial(describe, bundle.spec, form=Form.of(bundle.settings)))
        self.lone_slice = cache(self._lone_slice)

    def _lone_slice(self, layer: int) -> Slice:
        """Return the layer's slice as it would be with nothing else in it."""
        head = layer == self.bundle.spec.layers
        part = self._slice(layer)
        return part.replace(layers=(part.layers[1],) * 2 if head else (layer, layer + 1), head=head)

    def _graph(self, layer: int, key: GraphKey) -> LayerGraph:
        part, lone = self._slice(layer), self.bundle.signature(self.lone_slice(layer), key)
        graph = _between(self._loaded(self.bundle.graph(part, key)), self.bundle.signature(part, key), lone)
        return _find_stages(graph, lone, self.stages(layer))

    def _slice(self, layer: int) -> Slice:
        slices = self.bundle.manifest.slices
        return next((part for part in slices if layer in part.layer_range), slices[-1])


def _between(graph: Subgraph, whole: Signature, lone: Signature) -> Subgraph:
    """Return the part of a slice's graph that lies between the ports of `lone`."""
    ends = []
    for ports, outer in ((lone.inputs, whole.inputs), (lone.outputs, whole.outputs)):
        names = {(port.stage, port.role): name for name, port in outer.items()}
        ends.append({names.get((port.stage, port.role), port.stage): name for name, port in ports.items()})
    return graph.between(*ends)


def _find_stages(graph: Subgraph, ports: Signature, stages: Description) -> LayerGraph:
    results: dict[str, list[str]] = {}
    reads: dict[str, list[str]] = {}
    sources = {"x": [ports.inputs["x"].stage]}
    for node in graph.model.graph.node:
        read = list(dict.fromkeys(stage for name in node.input for stage in sources.get(name, ())))
        for name in node.output:
            sources[name], stage = read, _stage_in(name, ports, stages)
            if read and stage and (stage not in results or "#" in name):
                sources[name], reads[stage] = [stage], list(dict.fromkeys([*reads.get(stage, ()), *read]))
                results.setdefault(stage, []).append(name)
    return LayerGraph(graph, results, reads)


def _stage_in(name: str, ports: Signature, stages: Description) -> str | None:
    """Return the stage whose result this tensor is, if any."""
    if name in ports.outputs:
        return ports.outputs[name].stage
    # Beside a QDQ graph's integer tensors lie float ones, marked by an @. Masked scores have no meaning outside a
    # graph, and count as a part of the probabilities.
    stage, _, part = name.partition("/")
    if "@" in name or stage not in stages or stages[stage].range == "masked_scores":
        return None
    return stage if re.fullmatch(r"(new)?(#\d+)?", part) else None
