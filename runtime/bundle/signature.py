"""The inputs and outputs of a slice's graphs. The exporter builds to this, and the host feeds to it."""

from dataclasses import dataclass
from typing import Literal

from sparkport.runtime.bundle.spec import Kind, Spec
from sparkport.runtime.schema import Record

Layout = Literal["auto", "ring", "roll"]


class Port(Record):
    stage: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """The sizes of the KV cache."""

    spec: Spec
    context: int
    layout: Layout = "auto"

    def rolls(self, kind: Kind) -> bool:
        return kind == "sw" and self.layout == "roll"

    def span(self, kind: Kind) -> int | None:
        """How many tokens a query sees, its own included; None for all."""
        return self.spec.window if kind == "sw" else None

    def slots(self, kind: Kind) -> int:
        window = self.span(kind)
        if window is None:
            return self.context
        return min(self.context + 1, window) if self.rolls(kind) else min(self.context, window - 1)

    def drops_oldest(self, kind: Kind, tokens: int) -> bool:
        """Whether the graph itself shifts the window. With several tokens it cannot tell which are padding."""
        return self.rolls(kind) and tokens == 1

    def kv_bytes(self, layers: range) -> dict[str, int]:
        """The cache at two bytes an element, beside what it would be if every layer held the whole context."""
        sizes = {kv_owner(self.spec, layer): self.spec.sizes(layer) for layer in layers}
        entries = {layer: 4 * size.kv_heads * size.head_dim for layer, size in sizes.items()}
        hybrid = sum(entry * self.slots(self.spec.kinds[layer]) for layer, entry in entries.items())
        uniform = sum(entries.values()) * self.context
        return {"hybrid": hybrid, "uniform": uniform, "saved": uniform - hybrid}


def kv_owner(spec: Spec, layer: int) -> int:
    owner = spec.sizes(layer).kv_from
    return layer if owner is None else owner


def lends_kv(spec: Spec, layer: int) -> bool:
    """Whether a later layer reads this one's K and V."""
    return any(sizes.kv_from == layer for sizes in spec.resized.values())


def input_stage(layer: int) -> str:
    """The stage that `layer` reads. The head counts as the layer after the last."""
    return f"layer{layer - 1}.hidden" if layer else "embedding"


@dataclass(frozen=True)
class Signature:
    geometry: Geometry
    layers: range
    head: bool = False
    tokens: int = 1

    @property
    def kinds(self) -> list[Kind]:
        return list(dict.fromkeys(self.geometry.spec.kinds[layer] for layer in self.layers))

    def inputs(self) -> dict[str, Port]:
        geometry, spec, tokens = self.geometry, self.geometry.spec, self.tokens
        ports = {"x": Port(stage=input_stage(self.layers.start), shape=(1, tokens, spec.hidden))}
        for kind in self.kinds:
            keys = geometry.slots(kind) + tokens - geometry.drops_oldest(kind, tokens)
            widths = dict.fromkeys(("cos", "sin"), spec.rope[kind].dims) if self.turns(kind) else {}
            for table, width in (widths | {"mask": keys}).items():
                ports[f"{table}_{kind}"] = Port(stage=f"{table}_{kind}", shape=(1, 1, tokens, width))
        for index, layer in enumerate(self.layers):
            owner = spec.sizes(layer).kv_from
            for part in "kv" if self.holder(layer) == layer else ():
                stage = f"layer{layer if owner is None else owner}.{part}_cache"
                ports[f"{part}_cache_{index}"] = self._cache(stage, layer, geometry.slots(spec.kinds[layer]))
                if owner is not None:
                    ports[f"{part}_given_{index}"] = self._cache(stage, layer, tokens)
            if spec.side:
                ports[f"side_{index}"] = Port(stage=f"layer{layer}.side_input", shape=(1, tokens, spec.side))
        return ports

    def outputs(self) -> dict[str, Port]:
        geometry, spec, tokens = self.geometry, self.geometry.spec, self.tokens
        if self.head:
            ports = {"logits": Port(stage="logits", shape=(tokens, spec.vocab))}
        else:
            ports = {"hidden": Port(stage=input_stage(self.layers.stop), shape=(1, tokens, spec.hidden))}
        for index, layer in enumerate(self.layers):
            kind = spec.kinds[layer]
            entries = geometry.slots(kind) if geometry.drops_oldest(kind, tokens) else tokens
            for part in "kv" if spec.sizes(layer).kv_from is None else ():
                ports[f"{part}_new_{index}"] = self._cache(f"layer{layer}.{part}_cache", layer, entries)
        return ports

    def turns(self, kind: Kind) -> bool:
        """Whether any of these layers of that kind has a rotary embedding."""
        spec = self.geometry.spec
        return any(spec.kinds[layer] == kind and spec.sizes(layer).rotary for layer in self.layers)

    def holder(self, layer: int) -> int:
        """The first of these layers that uses the same K and V. The cache's ports go by its number."""
        owners = {other: kv_owner(self.geometry.spec, other) for other in self.layers}
        return next(other for other, owner in owners.items() if owner == owners[layer])

    def _cache(self, stage: str, layer: int, entries: int) -> Port:
        sizes = self.geometry.spec.sizes(layer)
        return Port(stage=stage, shape=(1, sizes.kv_heads, entries, sizes.head_dim))
