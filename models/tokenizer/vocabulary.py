"""One tokenizer.json that gives transformers' tokens by itself, since it is all that an app loads."""

import json
import shutil
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ConfigDict

from sparkport.models.files import Files, read_object
from sparkport.models.tokenizer.classes import TokenizerClass, tokenizer_class
from sparkport.models.tokenizer.settings import AddedToken, Settings
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.schema import Record
from sparkport.runtime.text import read_text

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "spiece.model", "tiktoken.model")

_COMPANIONS = ("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_SCHEMA = "sentencepiece.sentencepiece_model_pb2"
_WHOLE_TEXTS = {"truncation": None, "padding": None}


@dataclass(frozen=True)
class Vocabulary:
    content: dict[str, Any]
    """The contents of tokenizer.json."""
    named_tokens: dict[str, str]

    def id_of(self, name: str) -> int | None:
        added = self.content["added_tokens"]
        return next((token["id"] for token in added if token["content"] == self.named_tokens.get(name)), None)


class _Listed(AddedToken):
    id: int


class _Model(Record):
    model_config = ConfigDict(extra="ignore")

    vocab: dict[str, int] | list[tuple[str, float]]


class _Saved(Record):
    model_config = ConfigDict(extra="ignore")

    model: _Model
    added_tokens: list[_Listed] = []


class _OlderTokens(Record):
    ids: dict[str, int]


def read_vocabulary(files: Files, settings: Settings, config: dict[str, Any]) -> Vocabulary | None:
    if path := files.find("tokenizer.json"):
        content = read_object(files, path.name)
        saved = _Saved.parse(content, f"The tokenizer {path} cannot be read", "Fetch it again.")
        if known := tokenizer_class(content, settings, config):
            return _assembled(content, saved, known, settings, files)
    elif not any(files.find(name, optional=True) for name in VOCABULARIES):
        return None
    return converted(files, config)


def converted(files: Files, config: dict[str, Any]) -> Vocabulary:
    """Have transformers read the tokenizer, though it takes seconds to import. It sees no file that holds code."""
    fix = "Save a tokenizer.json beside the weights, with AutoTokenizer's save_pretrained."
    if not find_spec("transformers"):
        raise SparkportError(f"The tokenizer of {files.location} needs transformers, which is not installed. {fix}")
    found = {name: path for name in VOCABULARIES + _COMPANIONS if (path := files.find(name, optional=True))}
    if "tokenizer.json" not in found and "tokenizer.model" in found:
        _require_sentencepiece(files)
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    model_type = config.get("model_type")
    stand_in = CONFIG_MAPPING[model_type]() if model_type in CONFIG_MAPPING else PreTrainedConfig()
    stand_in.tokenizer_class = config.get("tokenizer_class")
    with TemporaryDirectory() as folder:
        for name, path in found.items():
            if path.suffix == ".model":
                shutil.copyfile(path, Path(folder, name))
            else:
                Path(folder, name).write_text(read_text(path), "utf-8", newline="\n")
        try:
            loaded = AutoTokenizer.from_pretrained(folder, config=stand_in, trust_remote_code=False)
            content = json.loads(loaded.backend_tokenizer.to_str())
        except Exception as error:  # its converters share no base class
            reason = " ".join(str(error).replace(folder, files.location).split()).rstrip(".")
            raise SparkportError(
                f"transformers cannot read the tokenizer of {files.location}: {reason}. {fix}"
            ) from None
    # Where a class finds none of the files that it wants, it makes a vocabulary of its special tokens alone.
    if len(content["model"]["vocab"]) <= len(loaded.all_special_tokens) + 1 or content["model"].get("merges") == []:
        raise SparkportError(f"{type(loaded).__name__} finds no whole vocabulary in {files.location}. {fix}")
    return Vocabulary(content | _WHOLE_TEXTS, dict(loaded.special_tokens_map))


def _require_sentencepiece(files: Files) -> None:
    if not find_spec("sentencepiece"):
        raise SparkportError(
            f"{files.location} has a tokenizer.model and no tokenizer.json. "
            "Run `pip install 'sparkport[sentencepiece]'` to read it."
        )
    try:
        import_module(_SCHEMA)
    except Exception:  # it loads only under the protobuf that it was made with; transformers' copy loads under any
        sys.modules[_SCHEMA] = import_module("transformers.utils.sentencepiece_model_pb2_new")


def _assembled(
    content: dict[str, Any], saved: _Saved, known: TokenizerClass, settings: Settings, files: Files
) -> Vocabulary:
    defaults = {name: AddedToken.model_validate(token) for name, token in known.named_tokens.items()}
    named = {name: token for name, token in (defaults | settings.named_tokens).items() if token and token.content}
    special = [*named.values(), *settings.other_special_tokens]
    listed = settings.added_tokens_decoder
    if listed is None:
        listed = _older_tokens(files, special) | {token.id: token for token in saved.added_tokens}
    kept = [] if known.steps else saved.added_tokens  # a class starts again from the bare vocabulary
    tokens = [listed[index] for index in sorted(listed)]
    present, names = {token.content for token in (*kept, *tokens)}, {token.content for token in named.values()}
    tokens += [token for token in special if token.content not in present]
    tokens = [token.replace(special=token.special or token.content in names) for token in tokens]
    if known.resets_special_tokens:
        tokens += [AddedToken.model_validate(token.content) for token in special]
    changes = {"added_tokens": _numbered(kept, tokens, saved.model), "model": content["model"] | known.model}
    return Vocabulary(content | known.steps | _WHOLE_TEXTS | changes, {name: t.content for name, t in named.items()})


def _older_tokens(files: Files, special: list[AddedToken]) -> dict[int, AddedToken]:
    what, contents = f"The added_tokens.json of {files.location}", {token.content for token in special}
    ids = _OlderTokens.parse({"ids": read_object(files, "added_tokens.json")}, what, "Correct it.").ids
    return {i: AddedToken(content=t, special=t in contents, normalized=t not in contents) for t, i in ids.items()}


def _numbered(kept: list[_Listed], tokens: list[AddedToken], model: _Model) -> list[dict[str, Any]]:
    """Number the added tokens. As in `tokenizers`, a new one takes the next free id, whichever its file gives it."""
    ids = model.vocab if isinstance(model.vocab, dict) else {piece: i for i, (piece, _) in enumerate(model.vocab)}
    free, entries = len(ids), {}
    for token in filter(lambda token: token.content, (*kept, *tokens)):
        if token.content not in ids:
            ids[token.content], free = free, free + 1
        entries[token.content] = {"id": ids[token.content], **token.model_dump(exclude={"id"})}
    return sorted(entries.values(), key=lambda entry: entry["id"])
