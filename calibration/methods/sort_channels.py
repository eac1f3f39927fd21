"""`sort_channels` (akin to RPTQ): rotate the stream within groups of channels that the norms scale alike.

A norm's gain folds into the rows of the matrices that read it. One rotation of all channels would then give the rows
of small gain the coarse steps of the large ones. In sorted groups, each block's scale suits its rows.
"""

import numpy as np

from sparkport.export.graph import describe
from sparkport.export.ops import Form
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.encoding import Array

GROUP = 64
# Groups spread outliers less than one rotation does, which costs about this much.
_LEAST_GAIN = 1.03


def channel_order(weights: Weights, layers: range) -> Array | None:
    """Return the channels by rising gain, so that GPTQ ends on the finest steps, or None if that would not pay."""
    spec = weights.spec
    if spec.hidden % GROUP or not layers:
        return None
    mlp_norms = (describe(spec, layer, Form()).stream_norms[-1] for layer in layers)
    squares = np.array([weights.tensor(norm.weights[0].name) for norm in mlp_norms]) ** 2 + 1e-20
    usual = np.mean(squares / squares.mean(1, keepdims=True), 0)
    order = np.argsort(usual, kind="stable")
    groups = usual[order].reshape(-1, GROUP).mean(1)
    return order.astype(np.float32) if groups.mean() > _LEAST_GAIN * np.exp(np.log(groups).mean()) else None
