"""Gather a tokenizer and its chat format from the files that share them."""

import json
import math
from collections.abc import Callable
from typing import Any

from sparkport.models.files import Files, read_object
from sparkport.models.tokenizer.settings import Settings
from sparkport.models.tokenizer.vocabulary import converted, read_vocabulary
from sparkport.runtime.language.response_template import own_markup
from sparkport.runtime.language.tokenizer import ChatFormat, Tokenizer
from sparkport.runtime.text import read_text

GENERATION = "generation_config.json"

_TEMPLATES = "additional_chat_templates"
_OLDER_GENERATION_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_tokenizer(
    files: Files, config: dict[str, Any], generation: Callable[[], dict[str, Any]], *, any_family: bool = False
) -> Tokenizer | None:
    """Return the tokenizer, or None if there is no vocabulary. With `any_family`, transformers always reads it."""
    settings = Settings.read(files)
    vocabulary = converted(files, config) if any_family else read_vocabulary(files, settings, config)
    if vocabulary is None:
        return None
    # The config's bos_token_id is no evidence of a BOS: Qwen's names a token that never starts a text.
    bos, eos = vocabulary.id_of("bos_token"), vocabulary.id_of("eos_token")
    templates, defaults = _template_files(files) or settings.templates, generation()
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    declared = (*(keys.get("eos_token_id") for keys in (defaults, config, text_config)), eos)
    chat = ChatFormat(
        template=templates.get("default"),
        templates={name: template for name, template in templates.items() if name != "default"},
        bos=bos,
        eos=eos,
        stop=tuple(dict.fromkeys(token for value in declared for token in _token_ids(value))),
        special_tokens=vocabulary.named_tokens,
        generation=defaults,
        markup=own_markup(settings.response_template),
    )
    return Tokenizer(json.dumps(vocabulary.content, ensure_ascii=False, separators=(",", ":")), chat)


def read_generation(files: Files, config: dict[str, Any]) -> dict[str, Any]:
    """Read generation_config.json. As in transformers, the model's config stands in if that is missing."""
    keys = read_object(files, GENERATION) or {key: config.get(key) for key in _OLDER_GENERATION_KEYS}
    return {
        key: value
        for key, value in keys.items()
        if key != "transformers_version" and not key.startswith("_") and value is not None and _finite(value)
    }


def _finite(value: Any) -> bool:
    """Return whether a value holds no NaN or infinity, which a manifest's strict JSON cannot."""
    if isinstance(value, list | dict):
        return all(map(_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _token_ids(value: Any) -> list[int]:
    """Return the ids in a config entry, which may be one id, a list, null or -1."""
    return [token for token in (value if isinstance(value, list) else [value]) if type(token) is int and token >= 0]


def _template_files(files: Files) -> dict[str, str]:
    others = [name.removesuffix(".jinja") for name in files.names(_TEMPLATES) if name.endswith(".jinja")]
    names = {"default": "chat_template.jinja"} | {n: f"{_TEMPLATES}/{n}.jinja" for n in others if n[:1] != "."}
    return {name: read_text(path) for name, file in names.items() if (path := files.find(file, optional=True))}
