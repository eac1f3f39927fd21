"""Which graph takes which positions of a scored sequence."""

from itertools import groupby

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import GraphKey
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.engine.teacher_forcing import Schedule
from sparkport.runtime.errors import SparkportError


def widest_graph(bundle: Bundle, length: int) -> GraphKey:
    """Return the key of the graph that reads a prompt of this length."""
    fitting = (key for key in bundle.keys.values() if key.context >= length)
    return max(fitting, key=lambda key: (key.tokens, -key.context))


def named_graph(bundle: Bundle, name: str | None, length: int) -> GraphKey:
    bundle.check_fits(length, "A window")
    if name is None:
        return widest_graph(bundle, length)
    if name not in bundle.keys:
        raise SparkportError(f"The bundle has no graph {name!r}. Choose one of {', '.join(bundle.keys)}.")
    if (key := bundle.keys[name]).context < length:
        raise SparkportError(
            f"The windows end at {length} tokens, and {name} holds {key.context}. "
            "Lower --window-tokens or --position, or choose another --graph."
        )
    return key


def through(key: GraphKey, taken: Array, filler: GraphKey) -> Schedule:
    """Return a schedule in which `key` runs the positions that are true in `taken`, and `filler` the others."""

    def schedule(bundle: Bundle, start: int, count: int) -> list[Step]:
        steps = []
        for graph, run in groupby(range(start, start + count), lambda at: key if taken[at] else filler):
            positions = list(run)
            for at in positions[:: graph.tokens]:
                steps.append(Step(bundle, graph, at, min(graph.tokens, positions[-1] + 1 - at)))
        return steps

    return schedule


def onwards(bundle: Bundle, key: GraphKey, position: int, length: int) -> Schedule:
    """Return a schedule that reads the prompt as an app does, and goes on with `key` from `position`."""
    return through(key, np.arange(length) >= position, widest_graph(bundle, length))
