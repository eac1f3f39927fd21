"""The text that bundles are scored on, as the tokens that a user's own call would give."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path

from sparkport.calibration.data.corpus import Corpus, find_passages, load_corpus
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.template import TemplateRefused
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.progress import note

HELD_OUT_TEXTS = Path(__file__).with_name("texts")
WINDOWS = 8
WINDOW_TOKENS = 256
_PROSE = (HELD_OUT_TEXTS / "english.txt", HELD_OUT_TEXTS / "technical.txt")
_SHORTEST = 3


@dataclass(frozen=True)
class HeldOut:
    """Text to score. Each of `windows` is a whole sequence: `position` tokens of earlier text, and then its own."""

    name: str
    windows: list[list[int]]
    position: int = 0
    unscored: int = 1
    """The positions at the start that say nothing of the window's text."""
    passages: tuple[str, ...] = ()
    """The calibration passages that the text holds."""
    running: Sequence[int] = ()
    """The user's text, uncut."""


def held_out_corpus(paths: Sequence[Path], tokenizer: Tokenizer | None, vocab: int, tokens: int) -> Corpus:
    return load_corpus(paths, tokenizer, vocab, tokens, HELD_OUT_TEXTS, from_start=True)


def hold_out(
    bundle: Bundle, text: Sequence[Path] = (), count: int | None = None, size: int | None = None, position: int = 0
) -> HeldOut:
    """Cut windows from the start of a user's text, or spread them over the built-in one to meet each of its kinds."""
    bundle.require_whole()
    context, wanted = bundle.settings.context, count or WINDOWS
    size = size or max(_SHORTEST, min(WINDOW_TOKENS, context - position))
    length, added = position + size, added_tokens(bundle.tokenizer)
    bundle.check_fits(length, f"A window at position {position}, with the text before it," if position else "A window")
    corpus = held_out_corpus(text, bundle.tokenizer, bundle.spec.vocab, max(context, position + wanted * size))
    tokens, needed, stride = corpus.tokens, length - len(added), size - len(added) * (position == 0)
    if size < _SHORTEST or (text and len(tokens) < needed):
        raise SparkportError(
            f"A window of {length} tokens (at least {_SHORTEST}) does not fit a text of {len(tokens)}. "
            "Pass a longer text, or change --window-tokens."
        )
    if len(tokens) < needed:
        note(f"The built-in text has {len(tokens)} tokens, so it is repeated. That flatters the bundle: pass --text.")
        tokens = list(islice(cycle(tokens), needed))
    available = (len(tokens) - needed) // stride + 1
    if count and available < count:
        note(f"The text fills {available} of the {count} windows asked for.")
    wanted = min(wanted, available)
    stride *= 1 if text else available // wanted
    windows = [opened(added, tokens[i * stride : i * stride + length], length) for i in range(wanted)]
    passages = tuple(sorted(find_passages(corpus.tokens, calibration_passages(bundle))))
    return HeldOut(corpus.name, windows, position, max(position, len(added)), passages, tokens if text else ())


def long_chat(bundle: Bundle, text: Sequence[int] = ()) -> list[int]:
    """Return a chat that fills the context: a request, and `text` or the built-in prose, repeated, as the answer."""
    tokenizer, context = bundle.tokenizer, bundle.settings.context
    request = added_tokens(tokenizer) if tokenizer or bundle.first_token is None else [bundle.first_token]
    if tokenizer:
        with suppress(TemplateRefused):
            request = tokenizer.encode_chat([{"role": "user", "content": "Write."}], thinking=False)
    text = text or held_out_corpus(_PROSE if tokenizer else (), tokenizer, bundle.spec.vocab, context).tokens
    return list(islice(chain(request, cycle(text)), context))


def added_tokens(tokenizer: Tokenizer | None) -> list[int]:
    """Return the tokens that the tokenizer puts before every text. For many models there are none."""
    if tokenizer is None:
        return []
    plain, whole = tokenizer.encode("a"), tokenizer.encode("a", special=True)
    return whole[: whole.index(plain[0])] if plain and plain[0] in whole else []


def opened(added: list[int], text: list[int], length: int) -> list[int]:
    """Return `length` tokens: the added ones, unless the text starts with them, and then the text, repeated if
    short.
    """
    return list(islice(chain([] if text[: len(added)] == added else added, cycle(text)), length))


def calibration_passages(bundle: Bundle) -> set[str]:
    return set(bundle.manifest.calibration.passages if bundle.manifest.calibration else ())
