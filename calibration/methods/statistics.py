"""Run a few samples through a plain float layer, for the statistics that choose its bases."""

from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from sparkport.calibration.data.samples import Samples, whole
from sparkport.calibration.data.spool import Spool
from sparkport.export.description import Space
from sparkport.export.ops import Form
from sparkport.runtime.bundle.encoding import Array, Tensors

_TOKENS = 1024
_QUIET_CHANNEL = 0.1


@dataclass
class Moments:
    """Sums over the tokens, for each channel of a stage before any change of basis."""

    count: int = 0
    total: Array = field(default_factory=lambda: np.zeros((), np.float32))
    squares: Array = field(default_factory=lambda: np.zeros((), np.float32))

    def add(self, values: Array) -> None:
        """[tokens, width] gives [width], and [heads, tokens, size] gives [heads, 1, size]."""
        self.count += values.shape[-2]
        self.total = self.total + values.sum(-2, keepdims=values.ndim == 3)
        self.squares = self.squares + (values**2).sum(-2, keepdims=values.ndim == 3)

    @property
    def mean(self) -> Array:
        return self.total / self.count

    @property
    def rms(self) -> Array:
        return np.sqrt(self.squares / self.count)


Statistics = dict[str, Moments]
"""Of each space that the layer has, and by their stages of the norms that read the stream."""


def plain_stream(samples: Samples) -> list[int]:
    """The samples that go through the plain float layers: a few for statistics, and the held-out ones."""
    count = min(len(samples.fitted), -(-_TOKENS // samples.tokens))
    return [*np.linspace(0, len(samples.fitted) - 1, count).astype(int).tolist(), *samples.held_out]


def advance_plain(samples: Samples, spool: Spool, layer: int, weights: Tensors, form: Form) -> Statistics:
    """Take ("plain", "x", sample) through the layer."""
    graph = samples.layer_graph(layer, Form(form.gelu))
    stages, statistics = graph.stages, Statistics()
    watched = {space: stages.original(space).name for space in get_args(Space) if stages.space(space)}
    if "values" in watched:
        watched["values"] = stages.space("values")[0].name
    watched |= {norm.name: norm.name for norm in stages.stream_norms}
    del watched["stream"]
    segment = whole(graph, lambda value: value.name in watched.values())
    for sample in plain_stream(samples):
        feeds = weights | samples.context_inputs(sample, layer) | {"x": spool["plain", "x", sample]}
        samples.keep(sample, layer, tensors := segment.run(feeds.__getitem__))
        spool["plain", "x", sample] = tensors["hidden"]
        for name, stage in watched.items() if sample in samples.fitted else ():
            values = tensors[stage][0]
            if name == "keys":  # a captured sample is one token, but brings a whole cache of keys
                values = np.concatenate([values, feeds["k_cache_0"][0][:, samples.cached(feeds, layer)]], axis=1)
            statistics.setdefault(name, Moments()).add(values)
    return statistics


def rms(values: Array, axis: int) -> Array:
    return np.sqrt(np.mean(values**2, axis=axis, keepdims=True))


def floored(magnitudes: Array) -> Array:
    """A channel that was quiet in calibration may not stay so, and must not be scaled up without bound."""
    return np.maximum(magnitudes, _QUIET_CHANNEL * magnitudes.mean(axis=-1, keepdims=True) + np.float32(1e-12))
