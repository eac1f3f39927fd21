"""Quantise the final norm and the head, a piece at a time, since the whole is the largest matrix by far."""

from collections.abc import Collection

import numpy as np

from sparkport.calibration.data.samples import Samples
from sparkport.calibration.data.spool import Spool
from sparkport.calibration.methods.hessian import input_hessian
from sparkport.calibration.methods.rotate import read_through
from sparkport.calibration.qdq.ranges import Ranges
from sparkport.calibration.sweep import Round
from sparkport.export.graph import head_pieces
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.progress import track

_ROWS_FOR_THE_RANGE = 512


class HeadSweep:
    def __init__(self, weights: Weights, samples: Samples, spool: Spool) -> None:
        self._weights, self._samples, self._spool = weights, samples, spool

    def run(
        self, gain: Array, basis: Basis, plain: Array, methods: Collection[str], ranges: Ranges, round_matrix: Round
    ) -> Array:
        """Round the head, after a norm of this `gain` and `basis`. Return the float logits of the rows `plain`."""
        samples, fitting = self._samples, "fit_outputs" in methods
        hessian = input_hessian(methods)
        stride, kept = -(-len(samples.fitted) * samples.tokens // _ROWS_FOR_THE_RANGE), []
        for sample in samples.fitted:
            h = self._normed(self._spool["rounded", "x", sample], gain)
            ranges.observe("final_norm", h)
            kept.append(h[-sample * samples.tokens % stride :: stride].copy())
            if hessian and fitting:
                hessian.add_with_exact(h, self._normed(self._spool["exact", "x", sample], gain))
            elif hessian:
                hessian.add(h)
        rows, logits = np.concatenate(kept), []
        if len(plain):
            plain = self._normed(plain[None], self._weights.tensor("final_norm.weight"))
        for name in track(head_pieces(self._weights.spec), "Calibrating the head"):
            piece = self._weights.tensor(name)
            logits.append(plain @ piece)
            ranges.observe("logits", rows @ round_matrix(name, read_through(basis, piece), hessian))
        return np.concatenate(logits, axis=1)

    def _normed(self, x: Array, gain: Array) -> Array:
        return np.asarray(x[0] / self._weights.spec.rms(x[0]) * gain)
