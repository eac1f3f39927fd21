"""One sequence's KV cache on one slice, kept as the graphs' own integers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.bundle.signature import Signature, kv_owner, lends_kv
from sparkport.runtime.engine.cache import slot_positions, write_entries
from sparkport.runtime.engine.carried import Carried
from sparkport.runtime.engine.steps import Step

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]


def stored_entries(bundle: Bundle, part: Slice) -> Tensors:
    """The stored first token's K and V in a slice, by stage."""
    layers = part.layer_range if bundle.manifest.first_token is not None else ()
    owners = dict.fromkeys(kv_owner(bundle.spec, layer) for layer in layers)
    return {f"layer{i}.{side}_cache": bundle.table(part, f"layer{i}.first_{side}") for i in owners for side in "kv"}


class SliceState:
    """`cache` has the arrays of the context that was used last, by their ports. It moves to whichever a step needs."""

    def __init__(
        self,
        bundle: Bundle,
        part: Slice,
        opening: Tensors | None = None,
        carried: Carried | None = None,
        allocate: Allocate = np.empty,
    ) -> None:
        """It starts with the entries of an `opening`: by default the stored first token's."""
        self.bundle, self.part, self._carried, self._allocate = bundle, part, carried or Carried(), allocate
        self.kinds = Signature(bundle.geometry, part.layer_range).kinds
        self._ports, outputs = part.graphs["decode"].inputs, part.graphs["decode"].outputs
        layers = {f"{side}_cache_{i}": layer for i, layer in enumerate(part.layer_range) for side in "kv"}
        self._layers = {name: layer for name, layer in layers.items() if name in self._ports}
        tables = {f"{table}_{kind}": kind for kind in self.kinds for table in ("cos", "sin", "mask")}
        self._tables = {name: kind for name, kind in tables.items() if name in self._ports}
        self._taken = [name for name in self._ports if name.startswith(("side_", "k_given_", "v_given_"))]
        lent = (name.replace("cache", "new") for name, layer in layers.items() if lends_kv(bundle.spec, layer))
        self._lent = {name: outputs[name].stage for name in lent}
        self._arrays: dict[tuple[str, int], Array] = {}
        self.cache: Tensors = {}
        self._given: Tensors = {}
        self._writes: list[tuple[str, Array, bool]] = []
        self._geometry = replace(bundle.geometry, context=0)
        self.move(min(bundle.keys.values()).context, 0)
        self.restart(stored_entries(bundle, part) if opening is None else opening)

    def restart(self, opening: Tensors) -> None:
        """Hold these entries alone. Other slots keep their codes, behind the mask."""
        for name in self._layers if opening else ():
            self._load(name, opening[self._ports[name].stage])

    def load(self, layer: int, keys: Array, values: Array) -> None:
        """Take the keys and values that a layer reads: [heads, positions from 0, size], in the checkpoint's basis."""
        if keys.shape[1] > self.context:
            self.move(self.bundle.settings.context, 0)
        for name in (name for name, holder in self._layers.items() if holder == layer):
            self._load(name, keys if name.startswith("k") else values)

    def feeds(self, step: Step, x: Array) -> Tensors:
        self.move(step.key.context, step.start)
        feeds = {"x": step.pad(x)} | {name: step.table(self.part, kind, name) for name, kind in self._tables.items()}
        for name in self._taken:
            stage = self._ports[name].stage
            values = self._carried.get(stage, step.start, x.shape[1])[None]
            self._given[name] = step.pad(self.bundle.to_graph(self.part, stage, values))
        return feeds | self._given | self.cache

    def lend(self, step: Step, outputs: Tensors, count: int) -> None:
        """Hand on the step's new entries that a later slice reads."""
        for name, stage in self._lent.items():
            new = outputs[name][:, :, -step.width :][:, :, :count]
            self._carried.put(stage, step.start, self.bundle.to_checkpoint(self.part, stage, new)[0])

    def store(self, step: Step, outputs: Tensors, rows: int | Sequence[int]) -> None:
        """Keep the keys and values of these rows of the step, or of its first so many."""
        kept = np.arange(rows) if isinstance(rows, int) else np.asarray(rows, np.intp)
        for name, cache, roll in self._writes:
            new, slot = self._given[name] if name in self._given else outputs[name], step.start % cache.shape[2]
            if roll and step.width == 1 and name not in self._given:
                cache[...] = new
            elif len(kept) == 1 and not roll:  # every layer of most passes comes this way, so it is one assignment
                cache[:, :, slot] = new[:, :, kept[0]]
            else:
                write_entries(cache, new.take(kept, 2), step.start, roll=roll)

    @property
    def context(self) -> int:
        return self._geometry.context

    def move(self, context: int, length: int) -> None:
        """Put the entries of a sequence of `length` tokens into the slots of another context's graphs."""
        if context == self.context:
            return
        old, new = self._geometry, replace(self._geometry, context=context)
        self._geometry, self._writes = new, []
        for name, layer in self._layers.items():
            kind, before = self.bundle.spec.kinds[layer], self.cache.get(name)
            cache = self.cache[name] = self._array(name, new.slots(kind))
            if before is not None and before is not cache and length:
                positions = slot_positions(old, kind, length)
                slots = np.argsort(positions)[-min(length, len(positions)) :]
                write_entries(cache, before[:, :, slots], length - len(slots), roll=new.rolls(kind))
            given = name.replace("cache", "given")
            self._writes.append(
                (given if given in self._ports else name.replace("cache", "new"), cache, new.rolls(kind))
            )

    def windows(self) -> list[Array]:
        """The arrays in which a new entry can take the place of an old one."""
        return [self.cache[name] for name, layer in self._layers.items() if self.bundle.spec.kinds[layer] == "sw"]

    def _load(self, name: str, entries: Array) -> None:
        codes = self.bundle.to_graph(self.part, self._ports[name].stage, entries[None])
        write_entries(self.cache[name], codes, 0, roll=self._geometry.rolls(self.bundle.spec.kinds[self._layers[name]]))

    def _array(self, name: str, slots: int) -> Array:
        if (name, slots) not in self._arrays:
            port = self._ports[name]
            encoding = self.bundle.encoding(self.part, port.stage)
            array = self._allocate((*port.shape[:2], slots, port.shape[3]), np.dtype(encoding.dtype))
            array[...] = encoding.zero_point
            self._arrays[name, slots] = array
        return self._arrays[name, slots]
