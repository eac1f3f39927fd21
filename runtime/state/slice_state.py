"""All that one sequence keeps on one slice."""

from collections.abc import Callable
from functools import partial

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Encoding, Tensors
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.bundle.signature import Signature
from sparkport.runtime.state.base import Allocate, State
from sparkport.runtime.state.extra_inputs import ExtraInputs
from sparkport.runtime.state.kv import new_cache
from sparkport.runtime.state.recurrent import ConvHistory, DeltaState


class SliceState:
    """The states of one slice's layers.

    `read_by` has the state behind each stage that a graph takes. The slices of one sequence share their `extras`.
    """

    def __init__(
        self, bundle: Bundle, part: Slice, extras: ExtraInputs | None = None, allocate: Allocate = np.empty
    ) -> None:
        self.bundle, self.part, self.extras = bundle, part, extras or ExtraInputs()
        self.read_by = new_states(bundle.signature(part), partial(bundle.encoding, part), allocate)
        self.states = list(dict.fromkeys(self.read_by.values()))

    def load(self, entries: Tensors) -> "SliceState":
        """Take this slice's among `entries`: by stage, from position 0 on, in the checkpoint's basis."""
        for state in self.states:
            if state.stages[0] in entries:
                state.load([self.bundle.to_graph(self.part, stage, entries[stage][None]) for stage in state.stages])
        return self


def new_states(signature: Signature, encoding: Callable[[str], Encoding], allocate: Allocate) -> dict[str, State]:
    states: dict[str, State] = {}
    for port in signature.ports("cache", "state"):
        if port.role == "cache":
            state: State = new_cache(port, encoding(port.stage), signature.geometry, allocate)
        elif port.tensor == "conv":
            state = ConvHistory(port, encoding(port.stage), allocate)
        elif port.tensor == "state":  # the ports of its pending rows follow
            state = DeltaState(signature, port.layer or 0, encoding(port.stage), allocate)
        states[port.stage] = state
    return states
