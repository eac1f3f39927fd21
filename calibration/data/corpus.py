"""Texts and chats, from the user's files or the built-in ones, as tokens."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.tokenizer import Tokenizer
from sparkport.runtime.text import read_json, read_text

BUILT_IN = Path(__file__).with_name("texts")
_PASSAGE_TOKENS = 24
_SEARCHED_TOKENS = 1 << 20
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Corpus:
    """One run of tokens for each file."""

    name: str
    parts: tuple[list[int], ...]

    @property
    def tokens(self) -> list[int]:
        return [token for part in self.parts for token in part]


def read_corpus(paths: Sequence[Path], tokenizer: Tokenizer) -> Corpus:
    """Text files, JSON Lines files of chats or texts, and folders of them."""
    parts = tuple(tokens for path in paths for file in _files(path) if (tokens := _tokens(file, tokenizer)))
    if not parts:
        raise SparkportError(f"There is no text in {', '.join(map(str, paths))}. Pass a file that has some.")
    return Corpus(", ".join(path.name for path in paths), parts)


def load_corpus(
    paths: Sequence[Path], tokenizer: Tokenizer | None, vocab: int, tokens: int, built_in: Path = BUILT_IN
) -> Corpus:
    """The user's text, else the built-in one; without a tokenizer, `tokens` seeded random tokens."""
    if tokenizer is None:
        if paths:
            raise SparkportError("--text needs a tokenizer, and this model has none. Leave --text out.")
        seed = list(b"calibration" if built_in == BUILT_IN else b"validate")
        return Corpus("random tokens", (np.random.default_rng(seed).integers(vocab, size=tokens).tolist(),))
    corpus = read_corpus(paths, tokenizer) if paths else Corpus("built-in", read_corpus([built_in], tokenizer).parts)
    if (highest := max(map(max, corpus.parts))) >= vocab:
        raise SparkportError(f"The tokenizer gives id {highest}, but the model has {vocab}. Use the model's own.")
    return corpus


def passage_hash(tokens: Sequence[int]) -> str:
    return blake2b(np.array(tokens[:_PASSAGE_TOKENS], "<u4").tobytes(), digest_size=6).hexdigest()


def find_passages(tokens: Sequence[int], passages: Collection[str]) -> set[str]:
    """Those of the hashed `passages` that `tokens` holds."""
    starts = range(min(len(tokens), _SEARCHED_TOKENS) if passages else 0)
    return {passage_hash(tokens[at : at + _PASSAGE_TOKENS]) for at in starts} & set(passages)


def _files(path: Path) -> list[Path]:
    path = path.expanduser()
    if not path.is_dir():
        return [path]
    found = [file for file in path.rglob("*") if file.suffix.lower() in (".txt", ".md", ".jsonl") and file.is_file()]
    visible = [file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)]
    if not visible:
        raise SparkportError(f"{path} holds no .txt, .md or .jsonl file. Pass a text file, or a folder of them.")
    return sorted(visible, key=Path.as_posix)


def _tokens(file: Path, tokenizer: Tokenizer) -> list[int]:
    if file.suffix.lower() == ".json":
        data = read_json(file)
        records = [json.dumps(record) for record in (data if isinstance(data, list) else [data])]
        unit = "item"
    elif file.suffix.lower() in (".jsonl", ".ndjson"):
        records, unit = read_text(file).split("\n"), "line"
    else:
        text = read_text(file)
        return tokenizer.encode(text) if text.strip() else []
    tokens = []
    for number, record in enumerate(records, 1):
        try:
            tokens += _record_tokens(json.loads(record), tokenizer) if record.strip() else []
        except (ValueError, KeyError, TypeError, RecursionError):
            raise SparkportError(
                f'{file}, {unit} {number}, is not {{"messages": [{{"role": ..., "content": ...}}, ...]}} '
                f'or {{"text": ...}}. Make each {unit} one such JSON object.'
            ) from None
    return tokens


def _record_tokens(record: Any, tokenizer: Tokenizer) -> list[int]:
    if isinstance(record, dict) and "text" in record:
        return tokenizer.encode(record["text"] + "\n")
    turns = record if isinstance(record, list) else record["messages" if "messages" in record else "conversations"]
    pairs = [(turn["role"], turn["content"]) if "role" in turn else (turn["from"], turn["value"]) for turn in turns]
    if not pairs or not all(isinstance(text, str) for pair in pairs for text in pair):
        raise TypeError
    messages = [{"role": _ROLES.get(role, role), "content": content} for role, content in pairs]
    return tokenizer.encode_chat(messages, reply=False)
