"""What a model tends to say after a few tokens, and the file of a bundle that holds it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Self

import numpy as np
import safetensors
import safetensors.numpy

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.errors import DamagedBundle
from sparkport.runtime.generate.sampling import best
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.schema import check_version

FILE = "draft_table.safetensors"
VERSION = 1
LONGEST = 3
"""The most tokens of a stored context."""

_FOLLOWERS = 16
_ASKED = 8
_ANSWERS = Path(__file__).with_name("answers.jsonl")
_ANSWER_TOKENS = 6000

Context = tuple[int, ...]
Followers = dict[int, float]
"""How often each token followed. One row of logits counts once, shared among its likeliest tokens."""


def likeliest(logits: Array) -> Followers:
    tokens = best(logits, _ASKED)
    weights = np.exp(logits[tokens] - logits[tokens[0]])
    return dict(zip(tokens.tolist(), (weights / weights.sum()).tolist(), strict=True))


def sample_answers(tokenizer: Tokenizer) -> Iterator[tuple[str, list[int]]]:
    """Yield built-in questions, each with the tokens of a model-written answer in an assistant's usual style."""
    left = _ANSWER_TOKENS
    for line in _ANSWERS.read_text("utf-8").splitlines():
        record = json.loads(line)
        if not (tokens := tokenizer.encode(record["answer"])[:left]):
            return
        left -= len(tokens)
        yield record["question"], tokens


class DraftTable:
    def __init__(self, sizes: Iterable[int] = range(LONGEST + 1)) -> None:
        """Start an empty table for contexts of these `sizes`, in rising order."""
        self.rows: dict[Context, tuple[float, Followers]] = {}
        """The times that a context was seen, and its followers."""
        self._sizes = list(sizes)

    def learn(self, before: Context, followers: Followers) -> None:
        for size in self._sizes:
            if size > len(before):
                break
            context = before[len(before) - size :]
            seen, known = self.rows.get(context) or (0, {})
            for token, share in followers.items():
                known[token] = known.get(token, 0) + share
            self.rows[context] = seen + 1, known

    def learn_text(self, tokens: Sequence[int]) -> None:
        longest = self._sizes[-1]
        for at, token in enumerate(tokens):
            self.learn(tuple(tokens[max(0, at - longest) : at]), {token: 1.0})

    def prune(self, contexts: Iterable[Context]) -> None:
        """Keep the likeliest followers of these contexts, in order."""
        for context in contexts:
            seen, followers = self.rows[context]
            if len(followers) > 1:
                self.rows[context] = seen, dict(sorted(followers.items(), key=itemgetter(1), reverse=True)[:_FOLLOWERS])

    def save(self, path: Path) -> None:
        self.prune(self.rows)
        contexts = np.full((len(self.rows), LONGEST), -1, np.int32)
        tokens = np.full((len(self.rows), _FOLLOWERS), -1, np.int32)
        times = np.zeros(tokens.shape, np.float16)
        for row, (context, (_, followers)) in enumerate(self.rows.items()):
            contexts[row, : len(context)] = context
            tokens[row, : len(followers)], times[row, : len(followers)] = list(followers), list(followers.values())
        seen = np.array([seen for seen, _ in self.rows.values()], np.float32)
        arrays: Tensors = {"contexts": contexts, "seen": seen, "tokens": tokens, "times": times}
        path.write_bytes(safetensors.numpy.save(arrays, {"version": str(VERSION)}))

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        """Load the bundle's table, or else make one from the built-in answers without running the model."""
        table = cls()
        if FILE in bundle.manifest.files:
            try:
                table._read(bundle.path(FILE), bundle.spec.vocab)
            except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
                raise DamagedBundle(f"{FILE} cannot be read ({error})") from None
        elif bundle.tokenizer:
            for _, tokens in sample_answers(bundle.tokenizer):
                table.learn_text([token for token in tokens if token < bundle.spec.vocab])
            table.prune(table.rows)
        return table

    def _read(self, path: Path, vocab: int) -> None:
        with safetensors.safe_open(path, "numpy") as file:
            check_version(path, int(file.metadata()["version"]), VERSION)
            arrays = {name: file.get_tensor(name) for name in ("contexts", "seen", "tokens", "times")}
        if arrays["tokens"].max(initial=0) >= vocab:
            raise ValueError("a token is outside the vocabulary")
        for context, seen, tokens, times in zip(*(array.tolist() for array in arrays.values()), strict=True):
            followers = {token: share for token, share in zip(tokens, times, strict=True) if token >= 0}
            self.rows[tuple(token for token in context if token >= 0)] = seen, followers
