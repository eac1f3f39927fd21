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
from sparkport.runtime.bundle.signature import Geometry, Signature
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.generate.cache import MASKED, position_tables
from sparkport.runtime.generate.rotary import rotary_tables
from sparkport.runtime.progress import track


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
        self._first: dict[int, tuple[Array, Array]] = {}
        # Moving a whole window along changes no score, and shows the keys at the angles of later positions.
        room = max(0, settings.context - self.tokens - 1)
        self._shifts = [room * (i * 5 % 8) // 7 for i in range(len(self._windows))]

    def start(self, spool: Spool, layer: int) -> None:
        if self.first_token is not None:
            spool["first", 0] = self._below.embed([self.first_token])[None]
        for sample, window in enumerate(self._windows):
            spool["start", sample] = self._below.embed(window)[None]
        for lower in track(range(layer), "Layers below the slice"):
            weights = self._below.layer(lower)
            self.enter(spool, lower, weights)
            segment = whole(self.layer_graph(lower, self._form))
            for sample in range(len(self._windows)):
                feeds = weights | self.context_inputs(sample, lower) | {"x": spool["start", sample]}
                spool["start", sample] = segment.run(feeds.__getitem__)["hidden"]

    def enter(self, spool: Spool, layer: int, weights: Tensors) -> Tensors:
        if self.first_token is None:
            return {}
        graph = slice_graph(Signature(self.geometry, range(layer, layer + 1)), self._form)
        tables = position_tables(self.geometry, self.geometry.spec.kinds[layer], 0, 1)
        feeds = weights | tables | self._empty_cache(layer) | {"x": spool["first", layer]}
        outputs = whole(graph).run(feeds.__getitem__)
        spool["first", layer + 1] = outputs["hidden"]
        keys, values = self._first[layer] = outputs["k_new_0"], outputs["v_new_0"]
        return {f"layer{layer}.first_k": keys[0], f"layer{layer}.first_v": values[0]}

    def context_inputs(self, sample: int, layer: int) -> Tensors:
        spec, start, shift = self.geometry.spec, int(self.first_token is not None), self._shifts[sample]
        kind = spec.kinds[layer]
        tables = position_tables(self.geometry, kind, start, self.tokens)
        positions = shift + start + np.arange(self.tokens)
        tables[f"cos_{kind}"], tables[f"sin_{kind}"] = rotary_tables(spec.rope[kind], positions)
        if self.first_token is None:
            return tables | self._empty_cache(layer)
        keys, values = self._first[layer]
        return tables | {
            "k_cache_0": _turned(keys, *rotary_tables(spec.rope[kind], np.array([shift]))),
            "v_cache_0": values,
        }

    def _empty_cache(self, layer: int) -> Tensors:
        sizes = self.geometry.spec.sizes(layer)
        return dict.fromkeys(("k_cache_0", "v_cache_0"), np.zeros((1, sizes.kv_heads, 1, sizes.head_dim), np.float32))


def _turned(keys: Array, cos: Array, sin: Array) -> Array:
    low, high, kept = np.split(keys, [cos.shape[-1] // 2, cos.shape[-1]], axis=-1)
    return np.concatenate([np.concatenate([low, high], -1) * cos + np.concatenate([-high, low], -1) * sin, kept], -1)
