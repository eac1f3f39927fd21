"""What calibration runs on: samples of a slice's input, with each layer's tables and cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from sparkport.calibration.data.spool import Spool
from sparkport.calibration.data.windows import Windows, openings
from sparkport.calibration.segments import whole
from sparkport.export.description import DescribedGraph
from sparkport.export.graph import slice_graph
from sparkport.export.ops import Form
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import Calibration, Settings
from sparkport.runtime.bundle.signature import Geometry, Port, Signature, shares_kv, side_stage
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.engine.driver import run_slice
from sparkport.runtime.engine.masks import MASKED, ancestry, position_table
from sparkport.runtime.progress import track

_FEW_TOKENS = 2048


class Samples(ABC):
    """The inputs to calibrate on, in the checkpoint's basis. Held-out samples are numbered after the fitted ones."""

    geometry: Geometry
    tokens: int
    fitted: range
    held_out: range
    openings: int | None = None
    """The last fitted sample, if it holds many first tokens side by side and no running text."""
    record: Calibration
    key: object
    _spool: Spool

    @abstractmethod
    def start(self, spool: Spool, layer: int) -> None:
        """Put each sample's input of `layer`, the bundle's first, in the spool as ("start", sample)."""

    @abstractmethod
    def feed(self, sample: int, port: Port) -> Array:
        """Return a sample's values for any input of a graph other than the stream."""

    def take(self, sample: int, port: Port, values: Array) -> None:
        """Keep an output if a later layer reads it."""
        if port.layer is not None and shares_kv(self.geometry.spec, port.layer):
            self._spool["shared", port.stage, sample] = values

    @property
    def ordinary(self) -> range:
        """The fitted samples other than the openings."""
        return self.fitted[: self.openings]

    @property
    def many(self) -> bool:
        """Whether there are enough tokens to pay for converting the weights to a faster type."""
        return self.tokens > 1 and self.record.tokens > _FEW_TOKENS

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
        *,
        exact: bool = False,
    ) -> Iterator[tuple[int, Tensors]]:
        """Take each sample's input through one float layer, and yield the outputs with whatever `tapped` picks."""
        graph = self.layer_graph(layer, form)
        segment = whole(graph, tapped, approximate=self.many and not exact)
        for sample, x in inputs:
            host = SampleHost(self, sample, graph.signature, x)
            yield sample, run_slice([host], lambda batch: [segment.run((weights | batch[0]).__getitem__)])[0]

    def cached(self, sample: int, cache: Port) -> Array:
        """Return which slots of a cache some token of the sample sees."""
        assert cache.layer is not None
        [mask] = Signature(self.geometry, range(cache.layer, cache.layer + 1), tokens=self.tokens).ports("mask")
        return np.asarray((self.feed(sample, mask)[0, 0, :, : -self.tokens] > MASKED).any(0))

    def layer_graph(self, layer: int, form: Form) -> DescribedGraph:
        return slice_graph(Signature(self.geometry, range(layer, layer + 1), tokens=self.tokens), form)


@dataclass
class SampleHost:
    """Feeds a graph's ports from one sample, with `x` as the residual stream."""

    samples: Samples
    sample: int
    signature: Signature
    x: Array

    def feed(self, port: Port) -> Array:
        return self.x if port.role == "stream" else self.samples.feed(self.sample, port)

    def take(self, port: Port, values: Array) -> None:
        self.samples.take(self.sample, port, values)


class TextSamples(Samples):
    """Samples from text. Each is a window of many tokens, run in one pass after an empty cache."""

    def __init__(self, windows: Windows, below: Weights, spec: Spec, settings: Settings) -> None:
        self._below, self._form = below, Form(settings.gelu)
        lead = [] if windows.first is None else [windows.first]
        self._windows = [lead + window for window in windows.fitted + windows.held_out]
        if spec.hybrid:  # its state runs on through the sample of openings, so some windows show other first tokens
            self._windows[1::2] = [window[2:] + window[-2:] for window in self._windows[1::2]]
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
        self._tables: dict[tuple[str, bool, int], Array] = {}

    def start(self, spool: Spool, layer: int) -> None:
        self._spool = spool
        for sample, tokens in enumerate(self._windows):
            spool["start", sample] = self._below.embed(tokens)[None]
            sides = self._below.side_inputs(tokens).swapaxes(0, 1) if self.geometry.spec.side else ()
            for number, side in enumerate(sides):
                spool["side", side_stage(number), sample] = side[None]
        for lower in track(range(layer), "Running the layers before the slice"):
            inputs = ((sample, spool["start", sample]) for sample in range(len(self._windows)))
            for sample, outputs in self.forward(lower, self._below.layer(lower), self._form, inputs):
                spool["start", sample] = outputs["hidden"]

    def feed(self, sample: int, port: Port) -> Array:
        if port.role in ("cache", "state"):
            return np.zeros(port.shape, np.float32)
        if port.role in ("side", "shared"):
            return self._spool[port.role, port.stage, sample]
        # Moving a whole window along changes no score, and shows the keys at the angles of later positions.
        tree = self._tree if sample == self.openings else None
        shift = self._room * (sample * 5 % 8) // 7 if tree is None and port.role != "mask" else 0
        if (key := (port.name, tree is None, shift)) not in self._tables:
            self._tables[key] = position_table(self.geometry, port, 0, tree, shift)
        return self._tables[key]
