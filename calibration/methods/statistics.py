"""Run a few samples through a plain float layer, for the statistics that choose its bases."""

from dataclasses import dataclass

import numpy as np

from sparkport.calibration.data.samples import Samples, whole
from sparkport.calibration.data.spool import Spool
from sparkport.export.ops import Form
from sparkport.runtime.bundle.encoding import Array, Tensors

_TOKENS = 1024
_QUIET_CHANNEL = 0.1


@dataclass(frozen=True)
class Statistics:
    """For each channel of a layer, before any change of basis."""

    query_rms: Array  # [heads, 1, size]
    key_mean: Array  # [kv_heads, 1, size]
    key_rms: Array
    value_rms: Array
    product_rms: Array  # [mlp]


def plain_stream(samples: Samples) -> list[int]:
    """The samples that go through the plain float layers: a few for statistics, and the held-out ones."""
    count = min(len(samples.fitted), -(-_TOKENS // samples.tokens))
    return [*np.linspace(0, len(samples.fitted) - 1, count).astype(int).tolist(), *samples.held_out]


def advance_plain(samples: Samples, spool: Spool, layer: int, weights: Tensors, form: Form) -> Statistics:
    """Take ("plain", "x", sample) through the layer."""
    graph = samples.layer_graph(layer, Form(form.gelu))
    found = graph.stages
    watched = [found.original("queries"), found.original("keys"), found.space("values")[0], found.original("product")]
    stages = [stage.name for stage in watched]
    segment = whole(graph, lambda value: value.name in stages)
    sums, count, keys = [np.zeros((), np.float32)] * 5, 0, 0
    for sample in plain_stream(samples):
        feeds = weights | samples.context_inputs(sample, layer) | {"x": spool["plain", "x", sample]}
        tensors = segment.run(feeds.__getitem__)
        spool["plain", "x", sample] = tensors["hidden"]
        if sample in samples.fitted:
            q, k, v, product = (tensors[stage][0] for stage in stages)
            # A captured sample is one token, but brings a whole cache of keys.
            k = np.concatenate([k, feeds["k_cache_0"][0][:, samples.cached(feeds, layer)]], axis=1)
            added = [x.sum(-2, keepdims=x.ndim == 3) for x in (q**2, k, k**2, v**2, product**2)]
            sums = [total + more for total, more in zip(sums, added, strict=True)]
            count, keys = count + samples.tokens, keys + k.shape[1]
    q2, k, k2, v2, product2 = sums
    values = np.sqrt(v2 / count).reshape(k.shape)
    return Statistics(np.sqrt(q2 / count), k / keys, np.sqrt(k2 / keys), values, np.sqrt(product2 / count))


def rms(values: Array, axis: int) -> Array:
    return np.sqrt(np.mean(values**2, axis=axis, keepdims=True))


def floored(magnitudes: Array) -> Array:
    """A channel that was quiet in calibration may not stay so, and must not be scaled up without bound."""
    return np.maximum(magnitudes, _QUIET_CHANNEL * magnitudes.mean(axis=-1, keepdims=True) + np.float32(1e-12))
