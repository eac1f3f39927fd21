"""Drive a slice: feed each port of its graph, run it, and hand each output back."""

from collections.abc import Callable, Sequence
from typing import Protocol

from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.signature import Port, Signature, shares_kv
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.state.slice_state import SliceState


class Host(Protocol):
    """One sequence's side of a graph's ports, for one run."""

    signature: Signature

    def feed(self, port: Port) -> Array: ...
    def take(self, port: Port, values: Array) -> None: ...


def feeds(host: Host) -> Tensors:
    return {name: host.feed(port) for name, port in host.signature.inputs.items()}


def run_slice(hosts: Sequence[Host], run: Callable[[list[Tensors]], list[Tensors]]) -> list[Tensors]:
    """Run one graph for each host, as a batch, and return all its outputs. A tapped graph may give more or fewer."""
    batch = run([feeds(host) for host in hosts])
    for host, outputs in zip(hosts, batch, strict=True):
        for name, port in host.signature.outputs.items():
            if name in outputs:
                host.take(port, outputs[name])
    return batch


class Pass:
    """A step of a sequence through one slice, from the codes `x`. Nothing enters the state until `accept`."""

    output: Array
    """The stream after the slice, or the logits."""

    def __init__(self, state: SliceState, step: Step, x: Array) -> None:
        self.signature, self.new = state.bundle.signature(state.part, step.key), Tensors()
        self._state, self._step, self._x, self.count = state, step, x, min(step.count, x.shape[1])

    def feed(self, port: Port) -> Array:
        state, step = self._state, self._step
        match port.role:
            case "cache" | "state":
                return state.read_by[port.stage].feed(step, port)
            case "stream":
                return step.pad(self._x)
            case "side" | "shared":
                values = state.extras.get(port.stage, step.start, self.count)[None]
                codes = step.pad(state.bundle.to_graph(state.part, port.stage, values))
                if port.role == "shared":
                    self.new[port.stage] = codes
                return codes
        return step.table(state.part, port)

    def take(self, port: Port, values: Array) -> None:
        state, step = self._state, self._step
        if port.layer is None:
            self.output = values
            return
        self.new[port.stage] = values
        if shares_kv(state.bundle.spec, port.layer):
            entries = values[:, :, -step.width :][:, :, : self.count]
            state.extras.put(port.stage, step.start, state.bundle.to_checkpoint(state.part, port.stage, entries)[0])

    def accept(self, rows: Sequence[int]) -> None:
        """Keep the new entries of these rows. A tapped graph gives none for a state that it does not read."""
        for state in self._state.states:
            if all(stage in self.new for stage in state.stages):
                state.store(self._step, [self.new[stage] for stage in state.stages], rows)
