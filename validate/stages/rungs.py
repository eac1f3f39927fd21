"""The rungs of the ladder from the reference to a device. Each computes a layer's stages for one run of tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from sparkport.export.graph import describe
from sparkport.export.ops import Form
from sparkport.models.aux_inputs import AuxInputs
from sparkport.models.reference import Reference
from sparkport.runtime.backends.base import Device
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.bundle.signature import input_stage
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import find_chip
from sparkport.validate.stages.trace import Trace, seen_scores, with_copies

REFERENCES = ("reference", "bf16")
_LADDER = (*REFERENCES, "float", "cpu", "qnn")


def height(name: str) -> int:
    """Return how far a rung is from the reference. Devices are furthest."""
    return _LADDER.index(name) if name in _LADDER else len(_LADDER)


def check_rungs(soc: str | None, *names: str) -> None:
    if soc:
        find_chip(soc)
    for name in names:
        if name not in _LADDER and "://" not in name:
            raise SparkportError(f"Unknown back end {name!r}. Use reference, bf16, float, cpu, qnn or a device.")


class Rung(Protocol):
    """The head counts as the layer after the model's last."""

    device: Device
    origin: int
    """The first position that has stages: the one after the opening."""

    def embed(self) -> Array: ...
    def through(self, part: Slice, x: Array) -> Array: ...
    def trace(self, layer: int, x: Array, stages: Collection[str] | None = None) -> Trace:
        """Run a layer on its input [positions, hidden], and return at least `stages`, by default all."""


@dataclass
class ReferenceRung:
    reference: Reference
    tokens: Sequence[int]
    bf16: bool = False
    origin: int = 0

    def __post_init__(self) -> None:
        self.device = Device(backend="bf16" if self.bf16 else "reference", where="cpu")
        self._aux = AuxInputs(self.tokens)

    def embed(self) -> Array:
        return self.reference.embed(self.tokens)

    def through(self, part: Slice, x: Array) -> Array:
        head = self.reference.checkpoint.spec.layers
        for layer in [*part.layer_range, *[head] * part.head]:
            x = self.trace(layer, x)[output_stage(layer, head)]
        return x

    def trace(self, layer: int, x: Array, stages: Collection[str] | None = None) -> Trace:
        spec = self.reference.checkpoint.spec
        if layer == spec.layers:
            return self.reference.head_stages(x, bf16=self.bf16)
        found = self.reference.stages(layer, x, self._aux, bf16=self.bf16)
        if "scores" in found:
            found["scores"] = seen_scores(spec, layer, found["scores"])
        every_copy = describe(spec, layer, Form(balance_keys=True, mix_product=True))
        return with_copies(every_copy, {f"layer{layer}.{kind}": values for kind, values in found.items()})


def output_stage(layer: int, layers: int) -> str:
    return "logits" if layer == layers else input_stage(layer + 1)
