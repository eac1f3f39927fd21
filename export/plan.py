"""Which layers a bundle holds, and how they are cut into slices."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil, prod

from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.errors import SparkportError

# QNN allows a graph 2 GiB. Compiling takes five times a graph's weights in memory, so slices stay far below that.
SLICE_WEIGHTS = 210_000_000
SLICE_LAYERS = 8
GRAPH_BYTES = 2 << 30

_WEIGHT_BYTES = {"fp32": 2, "fp16": 2, "w8a16": 1, "w4a16": 1, "w4a16-fast": 1}
"""The most bytes that a weight takes on the NPU: fp32 runs as fp16 there, and a 4-bit weight may be raised to 8."""


@dataclass(frozen=True)
class Planned:
    layers: range
    head: bool

    @property
    def name(self) -> str:
        return f"layers_{self.layers.start}_{self.layers.stop}" if self.layers else "head"

    def graph_file(self, graph: str) -> str:
        return f"{self.name}_{graph}.onnx"


def plan_slices(spec: Spec, settings: Settings) -> list[Planned]:
    """Plan slices of even size. The head gets its own if there is prefill, or no room beside the layers."""
    layers, width = settings.layer_range, _WEIGHT_BYTES[settings.recipe]
    each = max(sum(map(prod, spec.layer_shapes(layer).values())) for layer in layers)
    head = sum(map(prod, spec.head_shapes().values()))
    entry = max(sizes.kv_heads * sizes.head_dim for sizes in map(spec.sizes, layers))
    cache = 2 * entry * settings.context * (1 if settings.kv_bits == 8 else 2)
    for what, size in (("One layer", each * width + cache), ("The head", head * width * settings.head)):
        if size > GRAPH_BYTES:
            raise SparkportError(
                f"{what} needs {size / 2**30:.1f} GiB, and a QNN graph may hold 2. "
                "Use a quantised --recipe, a shorter --context or a smaller model."
            )
    most = max(1, min(SLICE_LAYERS, SLICE_WEIGHTS // each, GRAPH_BYTES // (each * width + cache)))
    # Layers that read another's K and V take them through ports, so they start a slice of their own.
    readers = (layer for layer in layers if spec.sizes(layer).kv_from is not None)
    plan = []
    for start, stop in pairwise(sorted({layers.start, next(readers, layers.stop), layers.stop})):
        count = ceil((stop - start) / most)
        edges = [start + (stop - start) * i // count for i in range(count + 1)]
        plan += [Planned(range(*pair), False) for pair in pairwise(edges)]
    if not settings.head:
        return plan
    last = plan[-1].layers
    apart = settings.chunk is not None or settings.recipe == "w4a16-fast"  # the host needs a rough head's input
    if not apart and len(last) * (each * width + cache) + head * width <= GRAPH_BYTES:
        return [*plan[:-1], Planned(last, True)]
    return [*plan, Planned(range(layers.stop, layers.stop), True)]
