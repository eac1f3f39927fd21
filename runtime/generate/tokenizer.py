"""The tokenizer, chat template and special tokens of a model, without transformers."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers
from tokenizers.decoders import DecodeStream

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.schema import Record

Message = Mapping[str, str]


class ChatFormat(Record):
    template: str | None = None
    bos: int | None = None
    eos: int | None = None
    stop: tuple[int, ...] = ()


class Tokenizer:
    def __init__(self, tokenizer_json: str, chat: ChatFormat) -> None:
        self.tokenizer_json = tokenizer_json
        self.chat = chat
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # tokenizers raises the bare base class
            raise SparkportError(f"The tokenizer cannot be read: {error}. Fetch tokenizer.json again.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Token ids; with `special`, including whatever the tokenizer adds by default."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise SparkportError("The text is not valid Unicode. Set the terminal to UTF-8.") from None
        return list(self._tokenizer.encode(text, add_special_tokens=special).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def stream(self) -> Callable[[int], str]:
        """A decoder of one token at a time, which holds back the bytes of an unfinished character."""
        state = DecodeStream(skip_special_tokens=True)
        return lambda token: state.step(self._tokenizer, token) or ""

    def encode_chat(self, messages: Sequence[Message], *, reply: bool = True, thinking: bool = True) -> list[int]:
        """A conversation under the model's template; with `reply`, ending where the model speaks."""
        if self.chat.template is None:
            return self.encode("\n".join(message["content"] for message in messages), special=True)
        tokens = {"bos_token": self.chat.bos, "eos_token": self.chat.eos}
        named = {name: self._tokenizer.id_to_token(i) for name, i in tokens.items() if i is not None}
        try:
            text = self._template.render(
                messages=list(messages), add_generation_prompt=reply, enable_thinking=thinking, **named
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise SparkportError(f"The chat template failed: {error}. Check it and the messages' roles.") from None
        return self.encode(text)

    @cached_property
    def _template(self) -> jinja2.Template:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self.chat.template or "")


def first_token(tokenizer: Tokenizer | None, otherwise: int | None) -> int | None:
    """What a sequence opens with: BOS, or for a model without one the token that its chat template starts with."""
    if tokenizer and tokenizer.chat.bos is not None:
        return tokenizer.chat.bos
    if tokenizer and tokenizer.chat.template is not None:
        return tokenizer.encode_chat([{"role": "user", "content": "Hello"}])[0]
    return otherwise


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
