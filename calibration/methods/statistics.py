"""Run a few samples through a plain float layer, for the statistics that choose its bases."""

from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from sparkport.calibration.data.samples import Samples
from sparkport.calibration.data.spool import Spool
from sparkport.export.description import Space
from sparkport.export.ops import Form
from sparkport.runtime.bundle.encoding import Array, Tensors

_TOKENS = 1024
_QUIET_CHANNEL = 0.1


def _zero() -> Array:
    return np.zeros((), np.float32)


@dataclass
class Moments:
    """Sums and peaks over the tokens, for each channel of a stage before any change of basis."""

    count: int = 0
    total: Array = field(default_factory=_zero)
    squares: Array = field(default_factory=_zero)
    peak: Array = field(default_factory=_zero)
    opening_peak: Array = field(default_factory=_zero)
    """The peak of a sequence's first tokens, which count in nothing else."""

    def add(self, values: Array, opening_rows: int = 0) -> None:
        """Add values of [tokens, width] to moments of [width], or [heads, tokens, size] to [heads, 1, size]."""
        (opening, values), keep = np.split(values, [opening_rows], axis=-2), values.ndim == 3
        self.count += values.shape[-2]
        self.total = self.total + values.sum(-2, keepdims=keep)
        self.squares = self.squares + (values**2).sum(-2, keepdims=keep)
        self.peak = np.maximum(self.peak, np.abs(values).max(-2, keepdims=keep, initial=0))
        self.opening_peak = np.maximum(self.opening_peak, np.abs(opening).max(-2, keepdims=keep, initial=0))

    @property
    def mean(self) -> Array:
        return self.total / self.count

    @property
    def rms(self) -> Array:
        return np.sqrt(self.squares / self.count)


Statistics = dict[str, Moments]
"""A layer's moments, keyed by the name of a space or by the stage of a norm that reads the stream."""


def plain_stream(samples: Samples) -> list[int]:
    """Return the samples that go through the plain float layers: a few for statistics, and the held-out ones."""
    count = min(len(samples.ordinary), -(-_TOKENS // samples.tokens))
    spread = np.linspace(0, len(samples.ordinary) - 1, count).astype(int).tolist()
    return [*spread, *samples.fitted[len(samples.ordinary) :], *samples.held_out]


def advance_plain(samples: Samples, spool: Spool, layer: int, weights: Tensors, form: Form) -> Statistics:
    """Take ("plain", "x", sample) through the layer."""
    form = Form(form.gelu)
    graph = samples.layer_graph(layer, form)
    stages, statistics, keys = graph.stages, Statistics(), graph.signature.ports("cache", tensor="k")
    watched = {space: stages.original(space).name for space in get_args(Space) if stages.space(space)}
    if "values" in watched:
        watched["values"] = stages.space("values")[0].name
    if "experts" in watched:  # before the router's weights, which are zero for most
        watched["experts"] = stages.space("experts")[1].name
    watched |= {norm.name: norm.name for norm in stages.stream_norms}
    del watched["stream"]
    inputs = ((sample, spool["plain", "x", sample]) for sample in plain_stream(samples))
    for sample, tensors in samples.forward(
        layer, weights, form, inputs, lambda value: _whole(value.name) in watched.values(), exact=True
    ):
        spool["plain", "x", sample] = tensors["hidden"]
        for name, stage in watched.items() if sample in samples.fitted else ():
            values = np.concatenate([piece[0] for key, piece in tensors.items() if _whole(key) == stage], axis=-1)
            if name == "keys":  # a captured sample is one token, but brings a whole cache of keys
                cached = samples.feed(sample, keys[0])[0][:, samples.cached(sample, keys[0])]
                values = np.concatenate([values, cached], axis=1)
            statistics.setdefault(name, Moments()).add(values, samples.opening_rows(sample))
    return statistics


def _whole(name: str | None) -> str:
    """Return the name of the tensor that this one is a piece of, or else its own."""
    return str(name).partition("/#")[0]


def rms(values: Array, axis: int) -> Array:
    return np.sqrt(np.mean(values**2, axis=axis, keepdims=True))


def floored(magnitudes: Array) -> Array:
    """Raise the smallest magnitudes, since a channel that was quiet in calibration may not stay so."""
    return np.maximum(magnitudes, _QUIET_CHANNEL * magnitudes.mean(axis=-1, keepdims=True) + np.float32(1e-12))
