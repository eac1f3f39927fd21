"""Choosing the next token."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from pydantic import BeforeValidator, Field

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.schema import Record

_LANES = 2048
_COLDEST, _HOTTEST = 1e-20, 1e20  # past these, float32 could overflow


def _a_number(value: Any) -> Any:
    if isinstance(value, bool | str):
        raise ValueError(f"{value!r} is not a number")
    return value.item() if isinstance(value, np.generic) else value


Whole = Annotated[int, BeforeValidator(_a_number)]
Real = Annotated[float, BeforeValidator(_a_number)]


class Sampling(Record):
    """The sampling settings. Temperature 0 is greedy, and a `top_k` of 0 or less is off."""

    temperature: Annotated[Real, Field(ge=0)] = 0.0
    top_k: Whole = 0
    top_p: Annotated[Real, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[Real, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[Real, Field(ge=0.01, le=100)] = 1.0
    """As in transformers, this penalty counts the prompt's tokens too. OpenAI's two count the answer's alone."""
    presence_penalty: Annotated[Real, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[Real, Field(ge=-2, le=2)] = 0.0
    logit_bias: dict[int, Annotated[Real, Field(ge=-100, le=100)]] = {}
    seed: Annotated[Whole, Field(ge=0)] | None = None


class Constraint(Protocol):
    def allowed(self) -> Array: ...
    def advance(self, token: int) -> None: ...
    @property
    def complete(self) -> bool: ...


class Sampler:
    """A token chooser, called with the model's logits once for each token of an answer, in order."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int] = (), constraint: Constraint | None = None) -> None:
        self._sampling, self._constraint = sampling, constraint
        self._random = np.random.default_rng(sampling.seed)
        self._seen, self._counts = set(prompt), dict[int, int]()

    @property
    def complete(self) -> bool:
        """Whether the constraint lets nothing more follow."""
        return self._constraint is not None and self._constraint.complete

    def __call__(self, logits: Array) -> int:
        logits = self._penalised(logits)
        if self._constraint:
            logits = np.where(self._constraint.allowed(), logits, -np.inf)
        token = self._draw(logits) if self._sampling.temperature else int(logits.argmax())
        if self._constraint:
            self._constraint.advance(token)
        self._seen.add(token)
        self._counts[token] = self._counts.get(token, 0) + 1
        return token

    def _penalised(self, logits: Array) -> Array:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            logits, seen = logits.copy(), list(self._seen)
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            logits, counts = logits.copy(), np.array(list(self._counts.values()))
            logits[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if sampling.logit_bias:
            logits = logits.copy()
            logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        return logits

    def _draw(self, logits: Array) -> int:
        sampling = self._sampling
        if 0 < sampling.top_k < len(logits):
            candidates = np.sort(best(logits, sampling.top_k))
            logits = logits[candidates]
        else:
            candidates = np.arange(len(logits))
        weights = np.exp((logits - logits.max()) / min(max(sampling.temperature, _COLDEST), _HOTTEST))
        if sampling.top_p < 1:
            total = weights.sum()
            # No token below this weight can be in the nucleus, and leaving them out spares most of the sort.
            likely = np.flatnonzero(weights >= min((1 - sampling.top_p) * total / len(weights), 1))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            kept = order[: np.searchsorted(weights[order].cumsum(dtype=np.float64), sampling.top_p * total) + 1]
            candidates, weights = candidates[kept], weights[kept]
        if sampling.min_p:
            weights[weights < sampling.min_p] = 0
        # The Gumbel-max trick. Each token has its own noise, so a slight change in the logits matters only in a near
        # tie of two. One draw over the summed weights would shift with every token's error.
        noise = _exponential(candidates, self._random.integers(2**32, dtype=np.uint32))
        return int(candidates[(weights / noise).argmax()])


def _exponential(tokens: Array, key: np.uint32) -> Array:
    """Return exponential noise that depends on the token and the key alone, so that only candidates need any."""
    bits = tokens.astype(np.uint32) * 0x9E3779B9 + key
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser
        bits ^= bits >> shift
        bits *= factor
    return np.asarray(-np.log1p((bits.astype(np.float32) + 0.5) * -(2.0**-32 - 2.0**-56)))


def best(logits: Array, count: int) -> Array:
    """Return the `count` likeliest tokens, in order."""
    if not 0 < count < min(len(logits), _LANES):
        return np.argsort(-logits, kind="stable")[:count] if count else np.empty(0, np.intp)
    # At least `count` tokens reach the count-th highest of the lanes' peaks, so only those that do are sorted.
    lanes = min(len(logits), _LANES)
    peaks = logits[: len(logits) // lanes * lanes].reshape(-1, lanes).max(0)
    floor = np.partition(peaks, -count)[-count]
    above = np.flatnonzero(logits >= floor)
    return np.asarray(above[np.argsort(-logits[above], kind="stable")[:count]])


class Score(NamedTuple):
    """The model's own log-probability of a token, before temperature and penalties, and those of its best."""

    token: int
    logprob: float
    top: dict[int, float]


def score(logits: Array, token: int, top: int) -> Score:
    peak = float(logits.max())
    total = peak + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    return Score(token, float(logits[token]) - total, {int(i): float(logits[i]) - total for i in best(logits, top)})
