"""Compute only the stages that were asked for, and those that they depend on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.signature import input_stage
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import track
from sparkport.validate.stages.graph_rung import GraphRung
from sparkport.validate.stages.rungs import Rung


@dataclass(frozen=True)
class Plan:
    entry: str
    layers: dict[int, list[str]]
    """The stages to compute in each layer, in dependency order."""
    wanted: list[str]

    @property
    def stages(self) -> list[str]:
        return [self.entry, *(stage for stages in self.layers.values() for stage in stages)]


def plan_stages(graphs: GraphRung, layers: range, patterns: Sequence[str], *, resumed: bool = False) -> Plan:
    """Plan the stages of `layers` that match a pattern: a name with * for any part, perhaps without its layer.

    Unless the run is `resumed` from the input of the first of them, the layers below are computed too.
    """
    settings, head = graphs.bundle.settings, graphs.bundle.spec.layers
    start, stop = settings.layers
    if not start <= layers.start < layers.stop <= stop:
        raise SparkportError(f"The bundle holds layers {start}:{stop}. Choose --layers within them.")
    first = layers.start if resumed else start
    run = [*range(first, layers.stop), *[head] * (settings.head and layers.stop == stop)]
    reads, entry = {layer: graphs.reads(layer) for layer in run}, input_stage(first)
    names = [entry] * (first == layers.start) + [s for layer in run if layer >= layers.start for s in reads[layer]]
    asked: set[str] = set()
    for pattern in patterns or ["*"]:
        found = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"layer*.{pattern}")]
        if not found:
            raise SparkportError(
                f"No stage of these layers matches {pattern!r}. Use names such as {names[2]}, with * for any part; "
                "`sparkport stages BUNDLE --plan` lists them."
            )
        asked.update(found)
    needed = set(asked)
    for stage, sources in reversed([item for stages in reads.values() for item in stages.items()]):
        if stage in needed:
            needed.update(sources)
    computed = {layer: [stage for stage in stages if stage in needed] for layer, stages in reads.items()}
    return Plan(entry, {k: v for k, v in computed.items() if v}, [name for name in names if name in asked])


def run_plan(plan: Plan, rung: Rung, x: Array) -> Iterator[tuple[str, Array]]:
    """Yield each wanted stage that the rung has, as [positions, ...]."""
    if plan.entry in plan.wanted:
        yield plan.entry, x
    for layer, stages in track(plan.layers.items(), "Layers"):
        trace = rung.trace(layer, x, stages)
        yield from ((s, trace[s].swapaxes(0, -2)) for s in stages if s in plan.wanted and s in trace)
        x = trace.get(input_stage(layer + 1), x)
