"""Texts and chats, from the user's files or the built-in ones, as tokens."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from sparkport.calibration.data.records import conversation_of
from sparkport.calibration.data.stretches import STRETCH, encode_in_stretches
from sparkport.calibration.data.text_files import PIECE, Piece, files_in, pieces_of
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.progress import note
from sparkport.runtime.text import check_size

BUILT_IN = Path(__file__).with_name("texts")
_CORE = ("chat.jsonl", "chinese.txt", "code.txt", "english.txt", "technical.txt")
_CORE_TOKENS = 4096
"""Up to so many tokens come from the core of the built-in text, which spares a quick build tokenising the rest."""

WHOLE_EXCERPTS = 1 << 10
"""A text of up to this many excerpts, 16 Mi characters, is tokenised whole."""

_TOKENS_AN_EXCERPT = 512
_PASSAGE_TOKENS = 24
_SEARCHED_TOKENS = 1 << 20


@dataclass(frozen=True)
class Corpus:
    """A tokenised text, whose `parts` hold the tokens of each file."""

    name: str
    parts: tuple[list[int], ...]

    @property
    def tokens(self) -> list[int]:
        return [token for part in self.parts for token in part]


def read_corpus(
    paths: Sequence[Path], tokenizer: Tokenizer, tokens: int = 0, *, from_start: bool = False, ours: bool = False
) -> Corpus:
    """Read texts, data sets and folders of them.

    Of a large one, read only enough to supply `tokens`: excerpts from all over it, or its start. Files that are `ours`
    are read quietly, and without the chats that the model's template refuses.
    """
    expanded = [path.expanduser() for path in paths]
    files = [file for path in expanded for file in (files_in(path, quiet=ours) if path.is_dir() else [path])]
    for file in files:
        check_size(file)
    pieces: Iterable[Piece] = (piece for index, file in enumerate(files) for piece in pieces_of(file, index))
    if not from_start:
        pieces = _spread(pieces, max(WHOLE_EXCERPTS // 4, tokens // _TOKENS_AN_EXCERPT))
    parts: dict[int, list[int]] = {}
    shared: dict[int, int] = {}  # one object for each id makes a list a fifth of the size
    count = 0
    for file_index, ids in _encoded(pieces, tokenizer, skip_refused=ours):
        parts.setdefault(file_index, []).extend(map(shared.setdefault, ids, ids))
        if (count := count + len(ids)) >= max(tokens, _SEARCHED_TOKENS) and from_start:
            break
    if not count:
        raise SparkportError(f"There is no text in {', '.join(map(str, paths))}. Pass a file that has some.")
    return Corpus(", ".join(path.name for path in paths), tuple(filter(None, parts.values())))


def load_corpus(
    paths: Sequence[Path],
    tokenizer: Tokenizer | None,
    vocab: int,
    tokens: int,
    built_in: Path = BUILT_IN,
    *,
    from_start: bool = False,
) -> Corpus:
    """Read the user's text, or else the built-in one. Without a tokenizer, make `tokens` seeded random tokens."""
    if tokenizer is None:
        if paths:
            raise SparkportError("--text needs a tokenizer, and this model has none. Leave --text out.")
        note(
            "Warning: the model has no tokenizer, so random tokens stand in for text. That suits random weights "
            "only: for trained ones, put the model's tokenizer files beside them and start again from there."
        )
        seed = list(b"calibration" if built_in == BUILT_IN else b"validate")
        return Corpus("random tokens", (np.random.default_rng(seed).integers(vocab, size=tokens).tolist(),))
    ours = [BUILT_IN / name for name in _CORE] if built_in == BUILT_IN and tokens <= _CORE_TOKENS else [built_in]
    corpus = read_corpus(paths or ours, tokenizer, tokens, from_start=from_start, ours=not paths)
    if (highest := max(map(max, corpus.parts))) >= vocab:
        raise SparkportError(
            f"The tokenizer gives id {highest}, but the model has only {vocab} tokens. Use its own tokenizer."
        )
    return corpus if paths else Corpus("built-in", corpus.parts)


def passage_hash(tokens: Sequence[int]) -> str:
    return blake2b(np.array(tokens[:_PASSAGE_TOKENS], "<u4").tobytes(), digest_size=6).hexdigest()


def find_passages(tokens: Sequence[int], passages: Collection[str]) -> set[str]:
    """Return those of the hashed `passages` that `tokens` holds."""
    starts = range(min(len(tokens), _SEARCHED_TOKENS) if passages else 0)
    return {found for at in starts if (found := passage_hash(tokens[at : at + _PASSAGE_TOKENS])) in passages}


def _spread(pieces: Iterable[Piece], count: int) -> Iterator[Piece]:
    """Return all the pieces, or `count` excerpts at even steps. Their total is not known until the end."""
    kept: list[list[Piece]] = []
    step, size = 1, 0
    for piece in pieces:
        if size // PIECE % step == 0:
            kept += [[] for _ in range(size // PIECE // step + 1 - len(kept))]
            kept[-1].append(piece)
            while len(kept) > max(WHOLE_EXCERPTS, 2 * count):
                kept, step = kept[::2], 2 * step
        size += piece.size
    if step > 1:
        kept = [excerpt for excerpt in kept if excerpt]
        kept = [kept[i] for i in np.linspace(0, len(kept) - 1, min(count, len(kept))).astype(int)]
        note(f"The text has {size:,} characters. Taking {len(kept)} excerpts from all over it.")
    return chain.from_iterable(kept)


def _encoded(pieces: Iterable[Piece], tokenizer: Tokenizer, *, skip_refused: bool) -> Iterator[tuple[int, list[int]]]:
    for (file, _), group in groupby(pieces, lambda piece: (piece.file, piece.where)):
        first = next(group)
        if isinstance(first.content, str):
            stretches = encode_in_stretches(tokenizer, (piece.content for piece in chain([first], group)))
        else:
            stretches = _chat(first, tokenizer)
        try:
            yield from ((file, ids) for ids in stretches)
        except SparkportError:
            if not skip_refused or isinstance(first.content, str):
                raise


def _chat(piece: Piece, tokenizer: Tokenizer) -> Iterator[list[int]]:
    chat = conversation_of(piece.content, piece.where)
    try:
        if piece.size <= STRETCH:
            yield tokenizer.encode_chat(chat.messages, tools=chat.tools, documents=chat.documents, reply=False)
        else:
            text = tokenizer.render_chat(chat.messages, tools=chat.tools, documents=chat.documents, reply=False)
            yield from encode_in_stretches(tokenizer, (text[at : at + PIECE] for at in range(0, len(text), PIECE)))
    except SparkportError as error:
        raise SparkportError(f"{piece.where} cannot be used. {error}") from None
