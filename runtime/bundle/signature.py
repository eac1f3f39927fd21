"""The inputs and outputs of a slice's graphs. The exporter builds to this, and the host feeds to it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.spec import Kind, Spec

CacheLayout = Literal["auto", "ring", "roll"]
PortRole = Literal["stream", "logits", "cos", "sin", "mask", "side", "cache", "new", "shared", "state", "rows"]
"""Attention reads its `cache` and gives `new` entries for it, which a later slice may take as its `shared` input.
A recurrent layer reads its `state` and gives `rows`, one for each token, from which the host makes the next state."""

PENDING_ROWS = 32
"""How many tokens the host may keep beside a delta layer's state before it folds them in."""
DECAY_SCALE = 64.0
"""Graphs give the logarithm of a decay times this, since the NPU's 16-bit floats lose a very slow one otherwise."""


@dataclass(frozen=True)
class Port:
    """An input or output of a graph. Its name is for binding it and says nothing that the other fields do not."""

    name: str
    role: PortRole
    stage: str
    shape: tuple[int, ...]
    layer: int | None = None
    """The layer whose state or side input it carries."""
    kind: Kind | None = None
    tensor: Literal["k", "v", "conv", "state", "update", "decay"] | None = None


@dataclass(frozen=True)
class Geometry:
    """The sizes of the KV cache."""

    spec: Spec
    context: int
    layout: CacheLayout = "auto"

    def rolls(self, kind: Kind) -> bool:
        return kind == "sw" and self.layout == "roll"

    def span(self, kind: Kind) -> int | None:
        """Return how many tokens a query sees, its own included, or None if it sees all."""
        return self.spec.window if kind == "sw" else None

    def slots(self, kind: Kind) -> int:
        window = self.span(kind)
        if window is None:
            return self.context
        return min(self.context + 1, window) if self.rolls(kind) else min(self.context, window - 1)

    def positions(self, kind: Kind, length: int) -> Array:
        """Return the position in each slot after `length` tokens, which is negative where the slot is empty."""
        slots, newest = self.slots(kind), length - 1
        if self.rolls(kind):
            return np.arange(length - slots, length)
        positions = np.arange(slots) + (newest - newest % slots)
        positions[newest % slots + 1 :] -= slots
        return positions

    def drops_oldest(self, kind: Kind, tokens: int) -> bool:
        """Return whether the graph shifts the window itself. With several tokens it cannot tell which are padding."""
        return self.rolls(kind) and tokens == 1

    def kv_bytes(self, layers: range) -> dict[str, int]:
        """Return the cache's size at 16 bits, and what it would be if every layer held the whole context."""
        sizes = {
            kv_owner(self.spec, layer): self.spec.sizes(layer) for layer in layers if not self.spec.recurrent(layer)
        }
        entries = {layer: 4 * size.kv_heads * size.head_dim for layer, size in sizes.items()}
        hybrid = sum(entry * self.slots(self.spec.kinds[layer]) for layer, entry in entries.items())
        uniform = sum(entries.values()) * self.context
        return {"hybrid": hybrid, "uniform": uniform, "saved": uniform - hybrid}


def kv_owner(spec: Spec, layer: int) -> int:
    owner = spec.sizes(layer).kv_from
    return layer if owner is None else owner


def shares_kv(spec: Spec, layer: int) -> bool:
    """Return whether a later layer reads this one's K and V."""
    return any(sizes.kv_from == layer for sizes in spec.resized.values())


def cache_stages(spec: Spec, layer: int) -> list[str]:
    """Return the stages of the keys and of the values that a layer reads."""
    return [f"layer{kv_owner(spec, layer)}.{tensor}_cache" for tensor in "kv"]


def side_stage(layer: int) -> str:
    return f"layer{layer}.side_input"


def input_stage(layer: int) -> str:
    """Return the stage that `layer` reads. The head counts as the layer after the last."""
    return f"layer{layer - 1}.hidden" if layer else "embedding"


@dataclass(frozen=True)
class Signature:
    geometry: Geometry
    layers: range
    head: bool = False
    tokens: int = 1

    @property
    def kinds(self) -> list[Kind]:
        """The kinds of attention among these layers."""
        spec = self.geometry.spec
        return list(dict.fromkeys(spec.kinds[layer] for layer in self.layers if not spec.recurrent(layer)))

    @cached_property
    def inputs(self) -> dict[str, Port]:
        geometry, spec, tokens, owners = self.geometry, self.geometry.spec, self.tokens, set()
        ports = [Port("x", "stream", input_stage(self.layers.start), (1, tokens, spec.hidden))]
        for kind in self.kinds:
            widths: dict[PortRole, int] = dict.fromkeys(
                ("cos", "sin") if self.rotates(kind) else (), spec.rope[kind].dims
            )
            widths["mask"] = geometry.slots(kind) + tokens - geometry.drops_oldest(kind, tokens)
            ports += [Port(f"{r}_{kind}", r, f"{r}_{kind}", (1, 1, tokens, n), kind=kind) for r, n in widths.items()]
        for index, layer in enumerate(self.layers):
            if spec.recurrent(layer):
                ports += self._state(index, layer)
            # Layers that read the same K and V share ports, which are numbered after the first of them.
            elif (owner := kv_owner(spec, layer)) not in owners:
                owners.add(owner)
                caches = self._kv(f"cache_{index}", "cache", layer, geometry.slots(spec.kinds[layer]))
                shared = self._kv(f"given_{index}", "shared", layer, tokens) if owner != layer else []
                ports += sorted(caches + shared, key=lambda port: port.stage)
            if spec.side:
                ports.append(Port(f"side_{index}", "side", side_stage(layer), (1, tokens, spec.side), layer))
        return {port.name: port for port in ports}

    @cached_property
    def outputs(self) -> dict[str, Port]:
        geometry, spec, tokens = self.geometry, self.geometry.spec, self.tokens
        if self.head:
            ports = [Port("logits", "logits", "logits", (tokens, spec.vocab))]
        else:
            ports = [Port("hidden", "stream", input_stage(self.layers.stop), (1, tokens, spec.hidden))]
        for index, layer in enumerate(self.layers):
            kind = spec.kinds[layer]
            entries = geometry.slots(kind) if geometry.drops_oldest(kind, tokens) else tokens
            if spec.recurrent(layer):
                ports += self._rows(index, layer)
            elif kv_owner(spec, layer) == layer:
                ports += self._kv(f"new_{index}", "new", layer, entries)
        return {port.name: port for port in ports}

    def ports(self, *roles: PortRole, **facts: object) -> list[Port]:
        """Return the inputs and outputs that have one of these roles, and these values in their other fields."""
        ports = (port for port in (*self.inputs.values(), *self.outputs.values()) if port.role in roles)
        return [port for port in ports if all(getattr(port, field) == value for field, value in facts.items())]

    def rotates(self, kind: Kind) -> bool:
        """Return whether any of these layers of that kind has a rotary embedding."""
        spec = self.geometry.spec
        return any(spec.kinds[layer] == kind and spec.sizes(layer).rotary for layer in self.layers)

    def _state(self, index: int, layer: int) -> list[Port]:
        spec = self.geometry.spec
        history = 1, (spec.conv_taps or 1) - 1, spec.conv_width(layer)
        ports = [Port(f"conv_state_{index}", "state", f"layer{layer}.conv_in", history, layer, tensor="conv")]
        if (delta := spec.delta) and spec.kinds[layer] == "delta":
            parts: tuple[Any, ...] = (
                ("delta_state", "state", delta.key_dim, delta.value_dim),
                ("pending_k", "k", PENDING_ROWS, delta.key_dim),
                ("pending_update", "update", PENDING_ROWS, delta.value_dim),
                ("pending_decay", "decay", 1, PENDING_ROWS + 1),
            )
            for name, tensor, *size in parts:
                shape = 1, delta.value_heads, *size
                ports.append(Port(f"{name}_{index}", "state", f"layer{layer}.{name}", shape, layer, tensor=tensor))
        return ports

    def _rows(self, index: int, layer: int) -> list[Port]:
        spec = self.geometry.spec
        shape: tuple[int, ...] = 1, self.tokens, spec.conv_width(layer)
        ports = [Port(f"conv_new_{index}", "rows", f"layer{layer}.conv_in", shape, layer, tensor="conv")]
        if (delta := spec.delta) and spec.kinds[layer] == "delta":
            widths: dict[Any, int] = {"k": delta.key_dim, "update": delta.value_dim, "decay": 1}
            for tensor, width in widths.items():
                name, shape = f"delta_{tensor}", (1, delta.value_heads, self.tokens, width)
                ports.append(Port(f"{name}_{index}", "rows", f"layer{layer}.{name}", shape, layer, tensor=tensor))
        return ports

    def _kv(self, name: str, role: PortRole, layer: int, entries: int) -> list[Port]:
        spec = self.geometry.spec
        sizes, (keys, values) = spec.sizes(layer), cache_stages(spec, layer)
        place = (1, sizes.kv_heads, entries, sizes.head_dim), kv_owner(spec, layer), spec.kinds[layer]
        return [Port(f"k_{name}", role, keys, *place, "k"), Port(f"v_{name}", role, values, *place, "v")]
