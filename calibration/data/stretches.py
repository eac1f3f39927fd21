"""Tokenise a long text in stretches, since `tokenizers` takes 160 bytes of memory for each byte that it is given."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from sparkport.runtime.language.tokenizer import Tokenizer

STRETCH = 1 << 16

_AROUND = 512
_TRIES = 32
_WORD_END = re.compile(r"\w(?=\s)")


def encode_in_stretches(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[list[int]]:
    """Yield the joined texts' tokens. Each stretch is encoded after the end of the last, which is then dropped."""
    held, done = "", 0
    for text in texts:
        held += text
        while len(held) > STRETCH + _AROUND:
            cut, before = _cut(tokenizer, held)
            yield tokenizer.encode(held[:cut])[done:]
            held, done = held[cut - _AROUND :], before
    yield tokenizer.encode(held)[done:]


def _cut(tokenizer: Tokenizer, text: str) -> tuple[int, int]:
    """Return a place whose earlier tokens do not depend on what follows, and how many are in `_AROUND` it."""
    words = [match.end() for match in _WORD_END.finditer(text, STRETCH - 8 * _AROUND, STRETCH)]
    for cut in chain(islice(reversed(words), _TRIES), range(STRETCH, STRETCH - _TRIES, -1)):
        before = tokenizer.encode(text[cut - _AROUND : cut])
        if tokenizer.encode(text[cut - _AROUND : cut + _AROUND])[: len(before)] == before:
            break
    return cut, len(before)
