"""Cut a corpus into calibration windows. All have one length, so that none is padded."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparkport.calibration.data.corpus import BUILT_IN, Corpus, passage_hash, read_corpus
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.tokenizer import Tokenizer

_LENGTH = 256
_SHORTEST = 8
_PAST_THE_WINDOW = 128
_BUILT_IN_SHARE = 12


@dataclass(frozen=True)
class Windows:
    """Each window is `first`, where the model has such a token, and then its own tokens."""

    source: str
    first: int | None
    fitted: list[list[int]]
    held_out: list[list[int]]
    passages: tuple[str, ...]


def cut_windows(
    corpus: Corpus,
    tokenizer: Tokenizer | None,
    first: int | None,
    spec: Spec,
    context: int,
    budget: int,
    held_out: int,
) -> Windows:
    tokens = corpus.tokens
    if len(tokens) < _SHORTEST:
        raise SparkportError(f"{corpus.name} has {len(tokens)} tokens, too few to calibrate on. Pass a longer text.")
    # Sliding layers must be seen after the first token has left their window.
    reach = min(context, spec.window + _PAST_THE_WINDOW, 4 * _LENGTH) if spec.window and "sw" in spec.kinds else 0
    length = min(max(_LENGTH, reach), len(tokens), budget)
    available, wanted = len(tokens) // length, -(-budget // length)
    spare = min(held_out, available // 4)
    extra = (
        _built_in(tokenizer, length, max(1, min(wanted, available) // _BUILT_IN_SHARE))
        if corpus.name != "built-in"
        else []
    )
    windows = _spread(tokens, length, min(available, max(1, wanted - len(extra)) + spare))
    held = {len(windows) * (i + 1) // (spare + 1) for i in range(spare)}
    fitted = [window for i, window in enumerate(windows) if i not in held]
    passages = tuple(passage_hash(window[length // 2 :] if length >= 64 else window) for window in fitted)
    opened = partial(_opened, first, tokenizer.encode("\n") if tokenizer else [])
    kept_back = [opened(windows[i]) for i in sorted(held)]
    return Windows(corpus.name, first, [opened(window) for window in fitted + extra], kept_back, passages)


def after(first: int | None, window: list[int]) -> list[int]:
    """The window as it follows `first`. One that starts with that token too, as a chat does, has it moved to the end:
    twice in a row it would show the huge activations of position 0, which no prompt does.
    """
    repeats = next((i for i, token in enumerate(window) if token != first), 0)
    return window[repeats:] + window[:repeats]


def _opened(first: int | None, line_break: list[int], window: list[int]) -> list[int]:
    """A chat opens as it does. Any other window was cut from running text, and opens with a line break: right after
    `first`, a stray word can take on the huge activations of position 0, and would then set the ranges for all.
    """
    if first is None or window[0] == first:
        return after(first, window)
    return (line_break + window)[: len(window)]


def _spread(tokens: list[int], length: int, count: int) -> list[list[int]]:
    starts = np.linspace(0, len(tokens) // length - 1, count).astype(int) * length
    return [tokens[start : start + length] for start in starts]


def _built_in(tokenizer: Tokenizer | None, length: int, count: int) -> list[list[int]]:
    """Windows unlike the user's text, chat first: its template puts special tokens in mid-sequence."""
    windows: list[list[int]] = []
    for name in ("chat.jsonl", "code.txt", "chinese.txt", "technical.txt") if tokenizer else ():
        assert tokenizer is not None
        with suppress(SparkportError):  # a template may refuse our chats, which is no fault of the user's text
            tokens = read_corpus([BUILT_IN / name], tokenizer).tokens
            windows += _spread(tokens, length, min(1, len(tokens) // length))
    return windows[:count]
