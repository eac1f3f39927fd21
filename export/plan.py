"""Which layers a bundle holds, and how they are cut into slices."""

import re
from dataclasses import dataclass
from math import ceil, prod

from runtime.errors import SparkportError
from runtime.manifest import Role, Settings
from runtime.spec import Spec

# QNN allows a graph 2 GiB. Compiling takes five times a graph's weights in memory, so slices stay far below that.
SLICE_WEIGHTS = 210_000_000
SLICE_LAYERS = 8
GRAPH_BYTES = 2 << 30

_WEIGHT_BYTES = {"fp32": 2, "fp16": 2, "w8a16": 1, "w4a16": 1}
"""On the NPU, at most: fp32 runs as fp16 there, and any 4-bit weight may be raised to 8."""


@dataclass(frozen=True)
class Planned:
    layers: range
    head: bool

    @property
    def name(self) -> str:
        return f"layers_{self.layers.start}_{self.layers.stop}" if self.layers else "head"

    def graph_file(self, role: Role) -> str:
        return f"{self.name}_{role}.onnx"


def parse_layers(text: str, spec: Spec) -> range:
    text = text.strip().lower()
    if text == "all":
        return range(spec.layers)
    if text in ("sliding", "full"):
        kind = "sw" if text == "sliding" else "full"
        if kind not in spec.kinds:
            raise SparkportError(f"This model has no {text} layer. Choose layers by number, such as --layers 0:1.")
        return range(spec.kinds.index(kind), spec.kinds.index(kind) + 1)
    match = re.fullmatch(r"(-?\d{1,9})?\s*:\s*(-?\d{1,9})?", text)
    if not match:
        raise SparkportError(f"Cannot read --layers {text!r}. Use all, sliding, full, or A:B such as 0:4.")
    start, stop = int(match[1] or 0), int(match[2] or spec.layers)
    if not 0 <= start < stop <= spec.layers:
        raise SparkportError(
            f"--layers {text} is out of range: the model has {spec.layers} layers. "
            f"Use A:B with 0 <= A < B <= {spec.layers}."
        )
    return range(start, stop)


def plan_slices(spec: Spec, settings: Settings) -> list[Planned]:
    """Slices of even size. The head has graphs of its own where there is prefill, or no room beside the layers."""
    layers, width = settings.layer_range, _WEIGHT_BYTES[settings.recipe]
    each, head = (sum(map(prod, shapes.values())) for shapes in (spec.layer_shapes(0), spec.head_shapes()))
    cache = 2 * spec.kv_heads * spec.head_dim * settings.context * (1 if settings.kv_bits == 8 else 2)
    for what, size in (("One layer", each * width + cache), ("The head", head * width * settings.head)):
        if size > GRAPH_BYTES:
            raise SparkportError(
                f"{what} needs {size / 2**30:.1f} GiB, and a QNN graph may hold 2. "
                "Use a quantised --recipe, a shorter --context or a smaller model."
            )
    most = max(1, min(SLICE_LAYERS, SLICE_WEIGHTS // each, GRAPH_BYTES // (each * width + cache)))
    count = ceil(len(layers) / most)
    edges = [layers.start + len(layers) * i // count for i in range(count + 1)]
    plan = [Planned(range(edges[i], edges[i + 1]), False) for i in range(count)]
    if not settings.head:
        return plan
    last = plan[-1].layers
    if settings.chunk is None and len(last) * (each * width + cache) + head * width <= GRAPH_BYTES:
        return [*plan[:-1], Planned(last, True)]
    return [*plan, Planned(range(layers.stop, layers.stop), True)]
