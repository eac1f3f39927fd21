"""The tokenizer, chat template and special tokens of a model, without transformers."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import tokenizers
from pydantic import Field

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.dialect import Dialect, describe
from sparkport.runtime.language.markup import Markup
from sparkport.runtime.language.messages import Conversation, JsonObject, Messages, Objects
from sparkport.runtime.language.template import Template, TemplateRefused, compiled
from sparkport.runtime.language.text_stream import TextStream
from sparkport.runtime.schema import Record

ESCAPE = "\ufdd0"
"""Inside a control token's text, this keeps it text. Unicode reserves the character for such uses."""


class ChatFormat(Record):
    template: str | None = None
    bos: int | None = None
    eos: int | None = None
    stop: tuple[int, ...] = ()
    templates: dict[str, str] = {}
    """The named templates beside the default one. A conversation with tools takes `tool_use`."""
    special_tokens: dict[str, str] = {}
    """The text of each name that a template may use, such as `pad_token`."""
    generation: JsonObject | None = None
    """The model's generation_config.json; None in a bundle from before it was recorded."""
    markup: Markup | None = Field(default=None, exclude_if=lambda markup: markup is None)
    """The checkpoint's own description of its thoughts and calls, where it has one."""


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

    def encode(self, text: str, *, special: bool = False, escaped: bool = False) -> list[int]:
        """Return token ids. `special` adds what the tokenizer adds by default, and `escaped` honours ESCAPE."""
        if not isinstance(text, str):
            raise SparkportError(f"Expected text, not a {type(text).__name__}. Messages need the chat template.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise SparkportError("The text is not valid Unicode. Set the terminal to UTF-8.") from None
        return list((self._escaping if escaped else self._tokenizer).encode(text, add_special_tokens=special).ids)

    def decode(self, ids: Sequence[int], shown: str = "") -> str:
        """Return the text, without the special tokens that are not in `shown`."""
        hidden = self._hidden(shown)
        return str(self._tokenizer.decode([i for i in ids if i not in hidden], skip_special_tokens=False))

    def stream(self, after: Sequence[int] = (), shown: str = "") -> TextStream:
        """Return a decoder for the tokens that follow `after`. It hides the special ones that are not in `shown`."""
        return TextStream(self._tokenizer, self._hidden(shown), after)

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Objects = None,
        documents: Objects = None,
        reply: bool = True,
        thinking: bool = True,
    ) -> list[int]:
        """Return the tokens that transformers gives a conversation. With `reply`, they end where the model speaks."""
        text = self.render_chat(messages, tools=tools, documents=documents, reply=reply, thinking=thinking)
        return self.encode(text, special=self.template(bool(tools)) is None)

    def render_chat(
        self,
        messages: Messages,
        *,
        tools: Objects = None,
        documents: Objects = None,
        reply: bool = True,
        thinking: bool = True,
    ) -> str:
        """Return the text that `encode_chat` encodes."""
        chat = Conversation.of(messages, tools, documents)
        return self.render(chat, {"add_generation_prompt": reply, "enable_thinking": thinking})

    def render(self, chat: Conversation, variables: JsonObject) -> str:
        if (template := self.template(bool(chat.tools))) is None:
            return "\n".join(message.content or "" for message in chat.messages)
        ids = {"bos_token": self.chat.bos, "eos_token": self.chat.eos}
        named = {name: self._tokenizer.id_to_token(i) for name, i in ids.items() if i is not None}
        return template.render(chat, named | self.chat.special_tokens | variables)

    def template(self, tools: bool = False) -> Template | None:
        source = self.chat.templates.get("tool_use", self.chat.template) if tools else self.chat.template
        return None if source is None else compiled(source)

    def unread(self, tools: Objects, documents: Objects) -> list[str]:
        """Return "tools" and "documents", as far as they are given and the chat template would ignore them."""
        template, offered = self.template(bool(tools)), {"tools": tools, "documents": documents}
        read = (template.variables if template else set()) | ({"tools"} if tools and self.dialect.tools_in else set())
        return [name for name, value in offered.items() if value and name not in read]

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    @cached_property
    def dialect(self) -> Dialect:
        source = " ".join([self.chat.template or "", *self.chat.templates.values()])
        added = {token.content: token.special for token in self._added.values()}
        return describe(source, added, self.chat.markup, lambda chat: self.render(chat, {}))

    def _hidden(self, shown: str) -> frozenset[int]:
        return frozenset(i for i, token in self._added.items() if token.special and token.content not in shown)

    @cached_property
    def _added(self) -> dict[int, tokenizers.AddedToken]:
        return dict(sorted(self._tokenizer.get_added_tokens_decoder().items()))

    @cached_property
    def _escaping(self) -> tokenizers.Tokenizer:
        """A tokenizer that finds control tokens first and drops ESCAPE next, so an escaped one stays text."""
        content, control = json.loads(self._tokenizer.to_str()), set(self.dialect.control)
        for token in content["added_tokens"]:
            token["normalized"] &= token["content"] not in control
        if merges := content["model"].get("merges"):
            content["model"]["merges"] = [pair for pair in merges if "".join(pair) not in control]
        steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}, content["normalizer"]]
        content["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        return tokenizers.Tokenizer.from_str(json.dumps(content))


def first_token(tokenizer: Tokenizer | None, otherwise: int | None) -> int | None:
    """Return the token that every chat opens with, or else the one that the tokenizer puts before every text, if any.

    A named BOS is no evidence: some models have one that nothing emits. `otherwise` is for a model with no tokenizer.
    """
    if tokenizer is None:
        return otherwise
    texts = ("Hello", "42")
    if tokenizer.chat.template is not None:
        with suppress(TemplateRefused):
            one, other = (tokenizer.encode_chat([{"role": "user", "content": text}])[:1] for text in texts)
            if one and one == other:
                return one[0]
    opening = tokenizer.encode(texts[0], special=True)[:1]
    return opening[0] if opening != tokenizer.encode(texts[0])[:1] else None
