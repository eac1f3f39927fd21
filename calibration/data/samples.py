"""What calibration runs on: samples of a slice's input, with each layer's tables and cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from sparkport.calibration.data.spool import Spool
from sparkport.calibration.data.windows import Windows, openings
from sparkport.calibration.segments import Segment
from sparkport.export.description import DescribedGraph
from sparkport.export.graph import slice_graph
from sparkport.export.ops import Form
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import Calibration, Settings
from sparkport.runtime.bundle.signature import Geometry, Signature, lends_kv
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.engine.cache import MASKED, ancestry, visible_keys
from sparkport.runtime.engine.rotary import rotary_tables
from sparkport.runtime.progress import track


class Samples(ABC):
    """Everything is in the checkpoint's basis. The held-out samples are numbered after the fitted ones."""

    geometry: Geometry
    tokens: int
    fitted: range
    held_out: range
    openings: int | None = None
    """The last fitted sample, if it holds many first tokens side by side and no running text."""
    record: Calibration
    key: object

    @abstractmethod
    def start(self, spool: Spool, layer: int) -> None:
        """Put each sample's input of `layer`, the bundle's first, in the spool as ("start", sample)."""

    @abstractmethod
    def context_inputs(self, sample: int, layer: int) -> Tensors:
        """The inputs of the layer's own graph, other than x."""

    @property
    def ordinary(self) -> range:
        """The fitted samples other than the openings."""
        return self.fitted[: self.openings]

    def opening_rows(self, sample: int) -> int:
        """Return how many rows at the start of a sample are first tokens, whose activations may be huge."""
        return 0 if self.openings is None else self.tokens if sample == self.openings else 1

    def forward(
        self,
        layer: int,
        weights: Tensors,
        form: Form,
        inputs: Iterable[tuple[int, Array]],
        tapped: Callable[[ir.Value], bool] = lambda _: False,
    ) -> Iterator[tuple[int, Tensors]]:
        """Take each sample's input through one float layer, and yield the outputs with whatever `tapped` picks."""
        segment = whole(self.layer_graph(layer, form), tapped)
        for sample, x in inputs:
            outputs = segment.run((weights | self.context_inputs(sample, layer) | {"x": x}).__getitem__)
            self.keep(sample, layer, outputs)
            yield sample, outputs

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
    """Each window is one pass of many tokens after an empty cache."""

    def __init__(self, windows: Windows, below: Weights, spec: Spec, settings: Settings) -> None:
        self._below, self._form = below, Form(settings.gelu)
        lead = [] if windows.first is None else [windows.first]
        self._windows = [lead + window for window in windows.fitted + windows.held_out]
        self.geometry, self.tokens = Geometry(spec, context=1), len(self._windows[0])
        if "first_token" in settings.methods:
            self.openings, (tokens, parents) = len(windows.fitted), openings(windows, self.tokens)
            self._windows.insert(self.openings, tokens)
            self._tree = ancestry(parents, self.tokens)
        self.fitted = range(len(self._windows) - len(windows.held_out))
        self.held_out = range(len(self.fitted), len(self._windows))
        count = sum(map(len, windows.fitted))
        self.record = Calibration(source=windows.source, tokens=count, passages=windows.passages)
        self.key = windows, below.source
        self._room = max(0, settings.context - self.tokens)

    def start(self, spool: Spool, layer: int) -> None:
        self._spool = spool
        for sample, tokens in enumerate(self._windows):
            spool["start", sample] = self._below.embed(tokens)[None]
            sides = self._below.side_inputs(tokens).swapaxes(0, 1) if self.geometry.spec.side else ()
            for number, side in enumerate(sides):
                spool["side", number, sample] = side[None]
        for lower in track(range(layer), "Layers below the slice"):
            inputs = ((sample, spool["start", sample]) for sample in range(len(self._windows)))
            for sample, outputs in self.forward(lower, self._below.layer(lower), self._form, inputs):
                spool["start", sample] = outputs["hidden"]

    def keep(self, sample: int, layer: int, outputs: Tensors) -> None:
        for side in "kv" if lends_kv(self.geometry.spec, layer) else ():
            if f"{side}_new_0" in outputs:
                self._spool["lent", layer, side, sample] = outputs[f"{side}_new_0"]

    def context_inputs(self, sample: int, layer: int) -> Tensors:
        spec, tree = self.geometry.spec, self._tree if sample == self.openings else None
        kind = spec.kinds[layer]
        # Moving a whole window along changes no score, and shows the keys at the angles of later positions.
        positions = self._room * (sample * 5 % 8) // 7 + np.arange(self.tokens) if tree is None else tree.sum(1) - 1
        cos, sin = rotary_tables(spec.rope[kind], positions)
        mask = np.where(visible_keys(self.geometry, kind, 0, self.tokens, tree), np.float32(0), MASKED)
        tables = {f"cos_{kind}": cos, f"sin_{kind}": sin, f"mask_{kind}": mask}
        return tables | self._carried(sample, layer) | self._empty_cache(layer)

    def _carried(self, sample: int, layer: int) -> Tensors:
        spec, owner = self.geometry.spec, self.geometry.spec.sizes(layer).kv_from
        given = {} if owner is None else {f"{side}_given_0": self._spool["lent", owner, side, sample] for side in "kv"}
        return given | ({"side_0": self._spool["side", layer, sample]} if spec.side else {})

    def _empty_cache(self, layer: int) -> Tensors:
        sizes = self.geometry.spec.sizes(layer)
        return dict.fromkeys(("k_cache_0", "v_cache_0"), np.zeros((1, sizes.kv_heads, 1, sizes.head_dim), np.float32))
