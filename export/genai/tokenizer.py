"""The bundle's tokenizer and chat template, in the files and the forms that genai's own tokenizer reads."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from sparkport.export.genai.template.expressions import Untranslatable
from sparkport.export.genai.template.translation import translate
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.progress import note

_BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def write_tokenizer(tokenizer: Tokenizer, folder: Path, strict: bool = True) -> None:
    """Write the tokenizer's files. Unless `strict`, an untranslatable template is written as it is, with a warning."""
    content, chat = json.loads(tokenizer.tokenizer_json), tokenizer.chat
    if steps := (content.get("pre_tokenizer") or {}).get("pretokenizers"):
        content["pre_tokenizer"]["pretokenizers"] = [plain for step in steps for plain in _as_splits(step)]
    if (content.get("pre_tokenizer") or {}).get("prepend_scheme") in ("first", "never"):
        # genai takes a decoder's `Strip` to mean a space after every special token, which this tokenizer does not add.
        decoders = (content.get("decoder") or {}).get("decoders", [])
        decoders[:] = [step for step in decoders if step["type"] != "Strip"]
    spell = tokenizers.Tokenizer.from_str(tokenizer.tokenizer_json).id_to_token
    named = {
        name: str(spell(token))
        for name, token in (("bos_token", chat.bos), ("eos_token", chat.eos))
        if token is not None
    }
    settings = {
        "tokenizer_class": _reader(content["model"]),
        "clean_up_tokenization_spaces": False,
        "unk_token": content["model"].get("unk_token"),
        **named,
        **chat.special_tokens,
    }
    if chat.template is not None:
        try:
            settings["chat_template"] = translate(tokenizer, named | chat.special_tokens)
        except Untranslatable as error:
            if strict:
                raise
            note(f"Warning: {error}")
            settings["chat_template"] = chat.template
    for name, data in (("tokenizer.json", content), ("tokenizer_config.json", settings)):
        (folder / name).write_bytes(json.dumps(data, ensure_ascii=False).encode())


def _reader(model: dict[str, Any]) -> str:
    """Return the class name by which genai picks its algorithm. Only Gemma's leaves a SentencePiece text unsplit."""
    if model.get("type") == "Unigram":
        return "T5Tokenizer"
    return "GemmaTokenizer" if model.get("byte_fallback") else "PreTrainedTokenizerFast"


def _as_splits(step: dict[str, Any]) -> list[dict[str, Any]]:
    """Rewrite a pre-tokenizer step as equivalent `Split` steps, since genai skips all others."""
    if step["type"] == "Digits":
        return [_split(r"\p{N}" if step.get("individual_digits") else r"\p{N}+")]
    if step["type"] == "ByteLevel" and step.get("use_regex", True) and not step.get("add_prefix_space"):
        return [_split(_BYTE_LEVEL_WORDS), step | {"use_regex": False}]
    return [step]


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
