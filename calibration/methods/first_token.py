"""`first_token`: let the graphs hold the huge activations of a sequence's first tokens, at little cost to the rest.

A few neurons of one MLP fire hundreds of times harder than usual on such tokens, and leave a huge value in a few
channels of the residual stream. Nothing here adds an op: it all goes into the ranges, the bases and the rounding.
"""

import numpy as np

from sparkport.calibration.data.samples import Samples
from sparkport.calibration.methods.statistics import Moments
from sparkport.export.ops import Form
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.progress import track

# Every later token attends to the first, so the error of its keys and values counts for more than one row's.
_FIRST_ROW = 4.0
_LARGEST_ROW = 4.0
_MOST_LIFT = 2.0


def huge_channel(weights: Weights, samples: Samples, layers: range, x: Array, form: Form) -> int:
    """Return the channel of the stream that grows most on the sample of openings, whose input is `x`."""
    assert samples.openings is not None
    peaks = np.abs(x[0]).max(0)
    for layer in track(layers, "Measuring the activations of first tokens"):
        [(_, outputs)] = samples.forward(layer, weights.layer(layer), form, {samples.openings: x}.items())
        x = outputs["hidden"]
        peaks += np.abs(x[0]).max(0)
    return int(peaks.argmax())


def tame_neurons(scale: Array, product: Moments, *, four_bits: bool) -> Array:
    """Scale down the neurons of an MLP whose first tokens exceed every ordinary value.

    Their rows of `down_proj` grow by as much, so coarser weights take a smaller share of the excess.
    """
    excess = product.opening_peak * np.abs(scale) / ((product.peak * np.abs(scale)).max() + np.float32(1e-20))
    return scale / np.maximum(excess, 1) ** (0.25 if four_bits else 0.5)


class RowWeights:
    """How much each row counts in one Hessian.

    A few large rows would stand for most of the text, so each is brought halfway, on a log scale, to the usual size
    that the first sample shows. No row may then far exceed that size, in the inputs or in the stream.
    """

    def __init__(self) -> None:
        self._usual: dict[str, float] = {}

    def __call__(self, inputs: Array, stream: Array | None = None) -> Array:
        """Return [tokens, 1] for the `inputs` [tokens, width] of one sample, whose product ends up in `stream`."""
        shortfall = self._shortfall("inputs", inputs)
        wanted = np.minimum(np.sqrt(shortfall), _MOST_LIFT)
        wanted[0] = _FIRST_ROW
        if stream is not None:
            # A huge row of the stream has huge errors, which would rule a fit. They do little harm after a norm.
            shortfall = np.minimum(shortfall, self._shortfall("stream", stream))
        return np.minimum(wanted, _LARGEST_ROW * shortfall)

    def _shortfall(self, name: str, rows: Array) -> Array:
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        if name not in self._usual:  # most rows are zero where experts are rarely chosen
            self._usual[name] = float(np.quantile(norms, 0.9)) or np.inf
        return self._usual[name] / (norms + np.float32(1e-6))
