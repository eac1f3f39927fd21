"""Measure the error and the use of range that a row of bisect's tables shows."""

import math
from typing import Any

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.validate.bisect.limits import AGREED_DB, ALIKE_DB
from sparkport.validate.metrics import snr_db
from sparkport.validate.stages.codec import Codec
from sparkport.validate.stages.graph_rung import GraphRung
from sparkport.validate.stages.trace import Trace

_TIE_STEPS, _TIE_SHARE = 4, 2.0**-10
_LARGEST_ROW = 4


def snr(expected: Array, found: Array) -> float:
    """Return decibels, or minus infinity where values are not finite, so that it is below every limit.

    A first token's huge row is scaled down on both sides, or it would hide the error of all the others.
    """
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(expected, dtype=np.float64).sum(-1, keepdims=True))
        usual = np.quantile(sizes, 0.5, method="lower")
        weights = np.fmin(1, _LARGEST_ROW * usual / sizes) if expected.ndim == 2 and usual else 1
        value = snr_db(expected * weights, found * weights)
    return -math.inf if math.isnan(value) else value


def shown(value: float) -> float | None:
    return round(value, 1) if math.isfinite(value) else None


def graph_rows(rung: GraphRung, graph: str, values: Array) -> Array:
    """Return the values at the positions that went through this graph."""
    steps = [step for step in rung.steps if step.key.name == graph]
    return values[..., steps[0].start - rung.origin : steps[-1].start + steps[-1].count - rung.origin, :]


def graph_snr(rung: GraphRung, graph: str, expected: Array, found: Array) -> float:
    return snr(graph_rows(rung, graph, expected), graph_rows(rung, graph, found))


def errors(rung: GraphRung, expected: Array, own: Array) -> dict[str, Any]:
    """Return the worst graph's error.

    Each is judged alone, or the many rows of prefill would hide the few of decode.
    """
    worst, graph = min((graph_snr(rung, key.name, expected, own), key.name) for key in rung.keys)
    return {"own_db": shown(worst), "graph": graph}


def worse(rung: GraphRung, graph: str, expected: Array, found: Array, than: Array) -> bool:
    """Return whether `found` is wrong in a way that `than` is not."""
    error, usual = (graph_snr(rung, graph, expected, values) for values in (found, than))
    return error < min(usual, AGREED_DB) - ALIKE_DB


def range_use(codec: Codec, stage: str, baseline: Trace) -> dict[str, Any]:
    encoding = codec.bundle.encoding(codec.part, stage)
    if not encoding.integer or not np.isfinite(baseline[stage]).all():
        return {}
    values = codec.bundle.basis(codec.part, stage).to_graph(codec.unshifted(stage, baseline))
    low, high = encoding.range
    # Probabilities and sigmoids cannot leave their range, whose edges are ordinary values.
    edge = (values < low + encoding.scale / 2) | (values > high - encoding.scale / 2) if low else np.zeros(1)
    used = max(values.max() / high, values.min() / low if low else 0)
    return {"clipped": float(edge.mean()), "range_used": float(f"{used:.3g}")}


def without_ties(codec: Codec, stage: str, baseline: Trace, expected: Array, found: Array) -> tuple[Array, int | None]:
    """Return `found` with the near ties between experts replaced by `expected`, and the number of those ties."""
    described = codec.stages[stage]
    if not (described.chooses and described.chosen_by):
        return found, None
    logits, encoding = baseline[described.chosen_by], codec.bundle.encoding(codec.part, described.chosen_by)
    edge = np.sort(logits)[:, -described.chooses, None]
    near = max(_TIE_STEPS * encoding.scale * encoding.integer, _TIE_SHARE * float(np.abs(logits).max()))
    differs = (expected > 0) != (found > 0)
    tied = differs.any(-1) & (~differs | (np.abs(logits - edge) <= near)).all(-1)
    return np.where(tied[:, None], expected, found), int(tied.sum())
