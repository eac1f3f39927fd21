"""The figures of one row."""

import math
from typing import Any

import numpy as np

from runtime.encoding import Array
from runtime.manifest import Role
from validate.bisect.limits import AGREED_DB, ALIKE_DB
from validate.metrics import snr_db
from validate.stages.codec import Codec
from validate.stages.graph_rung import GraphRung
from validate.stages.trace import Trace


def snr(expected: Array, found: Array) -> float:
    """Minus infinity where values are not finite, so that it is below every limit."""
    with np.errstate(invalid="ignore", over="ignore"):
        value = snr_db(expected, found)
    return -math.inf if math.isnan(value) else value


def shown(value: float) -> float | None:
    return round(value, 1) if math.isfinite(value) else None


def role_rows(rung: GraphRung, role: Role, values: Array) -> Array:
    """The positions that went through the graph of this role."""
    steps = [step for step in rung.steps if step.role == role]
    return values[..., steps[0].start - rung.origin : steps[-1].start + steps[-1].count - rung.origin, :]


def role_snr(rung: GraphRung, role: Role, expected: Array, found: Array) -> float:
    return snr(role_rows(rung, role, expected), role_rows(rung, role, found))


def errors(rung: GraphRung, expected: Array, own: Array) -> dict[str, Any]:
    """Each graph is judged alone, or the many rows of prefill would hide the few of decode."""
    worst, role = min((role_snr(rung, role, expected, own), role) for role in rung.roles)
    return {"own_db": shown(worst), "graph": role}


def worse(rung: GraphRung, role: Role, expected: Array, found: Array, than: Array) -> bool:
    """Whether `found` is wrong in a way that `than` is not."""
    error, usual = (role_snr(rung, role, expected, values) for values in (found, than))
    return error < min(usual, AGREED_DB) - ALIKE_DB


def range_use(codec: Codec, stage: str, given: Trace) -> dict[str, Any]:
    encoding = codec.bundle.encoding(codec.part, stage)
    if not encoding.integer or not np.isfinite(given[stage]).all():
        return {}
    values = codec.bundle.basis(codec.part, stage).to_graph(codec.unshifted(stage, given))
    low, high = encoding.range
    # Probabilities and sigmoids cannot leave their range, whose edges are ordinary values.
    edge = (values < low + encoding.scale / 2) | (values > high - encoding.scale / 2) if low else np.zeros(1)
    used = max(values.max() / high, values.min() / low if low else 0)
    return {"clipped": float(edge.mean()), "range_used": float(f"{used:.3g}")}
