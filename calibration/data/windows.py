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
    """The tokens to calibrate on. Each window runs after the token `first`, if the model has such a token."""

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


def openings(windows: Windows, length: int) -> tuple[list[int], list[int]]:
    """Return `length` tokens that open sequences, as a tree: the tokens, and the row that each follows or -1.

    Half come first themselves, a quarter follow the usual first token, and a quarter follow another.
    """
    first = windows.fitted[0][0] if windows.first is None else windows.first
    seen = list(dict.fromkeys(token for window in windows.fitted for token in window))
    tokens = [first, first, *(seen[i] for i in np.linspace(0, len(seen) - 1, length - 2).astype(int))]
    return tokens, [(-1, 0, -1, row - 1)[row % 4] for row in range(length)]


def _opened(first: int | None, line_break: list[int], window: list[int]) -> list[int]:
    """Return the window as it follows `first`, with nothing huge after position 0 that would pass for ordinary.

    Right after `first`, a stray word or `first` again can be huge too. So running text opens with a line break, and a
    chat has its own `first` moved to the end.
    """
    if first is not None and window[0] != first:
        return (line_break + window)[: len(window)]
    repeats = next((i for i, token in enumerate(window) if token != first), 0)
    return window[repeats:] + window[:repeats]


def _spread(tokens: list[int], length: int, count: int) -> list[list[int]]:
    starts = np.linspace(0, len(tokens) // length - 1, count).astype(int) * length
    return [tokens[start : start + length] for start in starts]


def _built_in(tokenizer: Tokenizer | None, length: int, count: int) -> list[list[int]]:
    """Return windows unlike the user's text, chat first: its template puts special tokens in mid-sequence."""
    windows: list[list[int]] = []
    for name in ("chat.jsonl", "code.txt", "chinese.txt", "technical.txt") if tokenizer else ():
        assert tokenizer is not None
        with suppress(SparkportError):  # a template may refuse our chats, which is no fault of the user's text
            tokens = read_corpus([BUILT_IN / name], tokenizer).tokens
            windows += _spread(tokens, length, min(1, len(tokens) // length))
    return windows[:count]
