"""What tokenizer_config.json, and the older files beside it, say of a tokenizer."""

from typing import Any, Self

from pydantic import ConfigDict, model_validator

from sparkport.models.files import Files, read_object
from sparkport.runtime.schema import Record

_FIX = "Correct it, or fetch it again."


class AddedToken(Record):
    """A token that is matched whole, before the text is split."""

    model_config = ConfigDict(extra="ignore")

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool
    special: bool = False

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, entry: Any) -> Any:
        entry = {"content": entry, "special": True} if isinstance(entry, str) else entry
        return {"normalized": not entry.get("special"), **entry} if isinstance(entry, dict) else entry


class _NamedTemplate(Record):
    name: str
    template: str


class Settings(Record):
    model_config = ConfigDict(extra="ignore")

    tokenizer_class: str | None = None
    auto_map: Any = None
    legacy: bool | None = None
    add_prefix_space: bool | None = None
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None
    response_template: Any = None
    added_tokens_decoder: dict[int, AddedToken] | None = None
    named_tokens: dict[str, AddedToken | None]
    """The special tokens by the names that templates use, such as `pad_token`."""
    other_special_tokens: list[AddedToken]

    @classmethod
    def read(cls, files: Files) -> Self:
        keys = read_object(files, "tokenizer_config.json")
        if "added_tokens_decoder" not in keys:
            for name, entry in read_object(files, "special_tokens_map.json").items():
                keys[name] = entry | {"special": True} if isinstance(entry, dict) and "content" in entry else entry
        extra = keys.get("extra_special_tokens") or keys.get("additional_special_tokens") or []
        named = {name: entry for name, entry in keys.items() if name.endswith("_token") and type(entry) is not bool}
        if isinstance(extra, dict):
            named, extra = named | extra, keys.get("additional_special_tokens") or []
        fields = keys | {"named_tokens": named, "other_special_tokens": extra}
        return cls.parse(fields, f"The tokenizer_config.json of {files.location}", _FIX)

    @property
    def templates(self) -> dict[str, str]:
        if isinstance(self.chat_template, list):
            return {entry.name: entry.template for entry in self.chat_template}
        return {"default": self.chat_template} if isinstance(self.chat_template, str) else self.chat_template or {}
