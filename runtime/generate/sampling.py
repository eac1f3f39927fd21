"""Choosing the next token."""

from typing import Annotated

import numpy as np
from pydantic import Field

from sparkport.runtime.bundle.encoding import Array, Encoding
from sparkport.runtime.schema import Record


class Sampling(Record):
    """Greedy at temperature 0. A `top_k` of 0 or less is off."""

    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_k: int = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=0)] | None = None


class Sampler:
    def __init__(self, sampling: Sampling, encoding: Encoding) -> None:
        self._sampling, self._encoding = sampling, encoding
        self._random = np.random.default_rng(sampling.seed)

    def __call__(self, codes: Array) -> int:
        sampling = self._sampling
        if sampling.temperature == 0:
            return int(codes.argmax())
        logits = self._encoding.decode(codes).astype(np.float64)
        candidates = np.arange(len(logits))
        if 0 < sampling.top_k < len(logits):
            candidates = np.sort(np.argpartition(logits, -sampling.top_k)[-sampling.top_k :])
        weights = np.exp((logits[candidates] - logits.max()) / sampling.temperature)
        weights /= weights.sum()
        if sampling.top_p < 1:
            # No token below this weight can be in the nucleus, and leaving them out spares most of the sort.
            likely = np.flatnonzero(weights >= min((1 - sampling.top_p) / len(weights), weights.max()))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            kept = order[: np.searchsorted(weights[order].cumsum(), sampling.top_p) + 1]
            candidates, weights = candidates[kept], weights[kept] / weights[kept].sum()
        return int(self._random.choice(candidates, p=weights))
