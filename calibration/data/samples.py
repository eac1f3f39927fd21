"""What calibration runs on: samples of a slice's input, with each layer's tables and cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from sparkport.calibration.data.spool import Spool
from sparkport.calibration.data.windows import Windows
from sparkport.calibration.segments import Segment
from sparkport.export.description import DescribedGraph
from sparkport.export.graph import slice_graph
from sparkport.export.ops import Form
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import Calibration, Settings
from sparkport.runtime.bundle.signature import Geometry, Signature, kv_owner, lends_kv
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.engine.cache import MASKED, position_tables, turned
from sparkport.runtime.engine.rotary import rotary_tables
from sparkport.runtime.progress import track

_FIRST = -1


class Samples(ABC):
    """Everything is in the checkpoint's basis. The held-out samples are numbered after the fitted ones."""

    geometry: Geometry
    tokens: int
    fitted: range
    held_out: range
    first_token: int | None = None
    record: Calibration
    key: object

    @abstractmethod
    def start(self, spool: Spool, layer: int) -> None:
        """Put each sample's input of `layer`, the bundle's first, in the spool as ("start", sample)."""

    @abstractmethod
    def context_inputs(self, sample: int, layer: int) -> Tensors:
        """The inputs of the layer's own graph, other than x."""

    def enter(self, spool: Spool, layer: int, weights: Tensors) -> Tensors:
        """Come to a layer; returns the fixed first token's K and V there, if there is one."""
        return {}

    def keep(self, sample: int, layer: int, outputs: Tensors) -> None:
        """Take note of a layer's new K and V, in case a later one reads them."""
        return

    def cached(self, feeds: Tensors, layer: int) -> Array:
        """Which slots of the cache in `feeds` some token sees."""
        mask = feeds[f"mask_{self.geometry.spec.kinds[layer]}"][0, 0]
        return (mask[:, : -self.tokens] > MASKED).any(0)

    def layer_graph(self, layer: int, form: Form) -> DescribedGraph:
        return slice_graph(Signature(self.geometry, range(layer, layer + 1), tokens=self.tokens), form)


def whole(graph: ir.Graph, tapped: Callable[[ir.Value], bool] = lambda _: False) -> Segment:
    return Segment(graph, list(graph), tapped)


class TextSamples(Samples):
    """Each window is one pass of many tokens, with a cache of one slot for the fixed first token."""

    def __init__(self, windows: Windows, below: Weights, spec: Spec, settings: Settings) -> None:
        self._below, self._form = below, Form(settings.gelu)
        self.first_token = windows.first if "first_token" in settings.methods else None
        lead = [] if windows.first is None or self.first_token is not None else [windows.first]
        self._windows = [lead + window for window in windows.fitted + windows.held_out]
        self.geometry, self.tokens = Geometry(spec, context=1), len(self._windows[0])
        self.fitted, self.held_out = range(len(windows.fitted)), range(len(windows.fitted), len(self._windows))
        count = sum(map(len, windows.fitted))
        self.record = Calibration(source=windows.source, tokens=count, passages=windows.passages)
        self.key = windows, below.source
        # Moving a whole window along changes no score, and shows the keys at the angles of later positions.
        room = max(0, settings.context - self.tokens - 1)
        self._shifts = [room * (i * 5 % 8) // 7 for i in range(len(self._windows))]

    def start(self, spool: Spool, layer: int) -> None:
        self._spool, firsts = spool, {} if self.first_token is None else {_FIRST: [self.first_token]}
        for sample, tokens in (firsts | dict(enumerate(self._windows))).items():
            spool[("first", 0) if sample == _FIRST else ("start", sample)] = self._below.embed(tokens)[None]
            for number, side in enumerate(
                self._below.side_inputs(tokens).swapaxes(0, 1) if self.geometry.spec.side else ()
            ):
                spool["side", number, sample] = side[None]
        for lower in track(range(layer), "Layers below the slice"):
            weights = self._below.layer(lower)
            self.enter(spool, lower, weights)
            segment = whole(self.layer_graph(lower, self._form))
            for sample in range(len(self._windows)):
                feeds = weights | self.context_inputs(sample, lower) | {"x": spool["start", sample]}
                self.keep(sample, lower, outputs := segment.run(feeds.__getitem__))
                spool["start", sample] = outputs["hidden"]

    def enter(self, spool: Spool, layer: int, weights: Tensors) -> Tensors:
        if self.first_token is None:
            return {}
        graph = slice_graph(Signature(self.geometry, range(layer, layer + 1)), self._form)
        tables = position_tables(self.geometry, self.geometry.spec.kinds[layer], 0, 1)
        feeds = weights | tables | self._empty_cache(layer) | self._carried(_FIRST, layer)
        outputs = whole(graph).run((feeds | {"x": spool["first", layer]}).__getitem__)
        spool["first", layer + 1], owner = outputs["hidden"], kv_owner(self.geometry.spec, layer)
        for side in "kv" if owner == layer else ():
            spool["lent", layer, side, _FIRST] = outputs[f"{side}_new_0"]
        return {f"layer{owner}.first_{side}": spool["lent", owner, side, _FIRST][0] for side in "kv"}

    def keep(self, sample: int, layer: int, outputs: Tensors) -> None:
        for side in "kv" if lends_kv(self.geometry.spec, layer) else ():
            if f"{side}_new_0" in outputs:
                self._spool["lent", layer, side, sample] = outputs[f"{side}_new_0"]

    def context_inputs(self, sample: int, layer: int) -> Tensors:
        spec, start, shift = self.geometry.spec, int(self.first_token is not None), self._shifts[sample]
        kind, owner = spec.kinds[layer], kv_owner(spec, layer)
        tables = position_tables(self.geometry, kind, start, self.tokens) | self._carried(sample, layer)
        positions = shift + start + np.arange(self.tokens)
        tables[f"cos_{kind}"], tables[f"sin_{kind}"] = rotary_tables(spec.rope[kind], positions)
        if self.first_token is None:
            return tables | self._empty_cache(layer)
        keys, values = (self._spool["lent", owner, side, _FIRST] for side in "kv")
        if spec.sizes(owner).rotary:
            keys = turned(keys, *rotary_tables(spec.rope[kind].replace(amplitude=1.0), np.array([shift])))
        return tables | {"k_cache_0": keys, "v_cache_0": values}

    def _carried(self, sample: int, layer: int) -> Tensors:
        spec, owner = self.geometry.spec, self.geometry.spec.sizes(layer).kv_from
        given = {} if owner is None else {f"{side}_given_0": self._spool["lent", owner, side, sample] for side in "kv"}
        return given | ({"side_0": self._spool["side", layer, sample]} if spec.side else {})

    def _empty_cache(self, layer: int) -> Tensors:
        sizes = self.geometry.spec.sizes(layer)
        return dict.fromkeys(("k_cache_0", "v_cache_0"), np.zeros((1, sizes.kv_heads, 1, sizes.head_dim), np.float32))
