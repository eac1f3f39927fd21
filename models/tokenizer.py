"""The vocabulary of a Hugging Face checkpoint, gathered from the files that share it."""

from typing import Any

from sparkport.models.files import Files, read_object
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.tokenizer import ChatFormat, Tokenizer
from sparkport.runtime.text import read_text


def read_tokenizer(files: Files, config: dict[str, Any]) -> Tokenizer | None:
    path = files.find("tokenizer.json")
    if path is None:
        return None
    tokenizer = Tokenizer(read_text(path), ChatFormat())
    settings = read_object(files, "tokenizer_config.json")
    if "bos_token" not in settings or "eos_token" not in settings:
        settings = read_object(files, "special_tokens_map.json") | settings
    # The config's bos_token_id is no evidence of a BOS: Qwen's names a token that never starts a text.
    bos, eos = (_token_id(tokenizer, settings.get(key)) for key in ("bos_token", "eos_token"))
    generation = read_object(files, "generation_config.json")
    declared = (generation.get("eos_token_id"), config.get("eos_token_id"), eos)
    stop = tuple(dict.fromkeys(token for value in declared for token in token_ids(value)))
    tokenizer.chat = ChatFormat(template=_template(files, settings), bos=bos, eos=eos, stop=stop)
    return tokenizer


def token_ids(value: Any) -> list[int]:
    """The ids in a config entry, which may be one id, a list, null or -1."""
    return [token for token in (value if isinstance(value, list) else [value]) if type(token) is int and token >= 0]


def _token_id(tokenizer: Tokenizer, token: Any) -> int | None:
    text = token.get("content") if isinstance(token, dict) else token
    ids = tokenizer.encode(text) if isinstance(text, str) else []
    return ids[0] if len(ids) == 1 else None


def _template(files: Files, settings: dict[str, Any]) -> str | None:
    if path := files.find("chat_template.jinja", optional=True):
        return read_text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template")
    if template is not None and not isinstance(template, str):
        raise SparkportError(f"The chat_template in tokenizer_config.json of {files.location} is not text. Correct it.")
    return template
