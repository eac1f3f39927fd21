"""The tokenizer, chat template and special tokens of a model, without transformers."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import tokenizers

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.messages import Conversation, JsonObject, Messages, Objects
from sparkport.runtime.language.template import Template, TemplateRefused, compiled
from sparkport.runtime.language.text_stream import TextStream
from sparkport.runtime.schema import Record


class ChatFormat(Record):
    template: str | None = None
    bos: int | None = None
    eos: int | None = None
    stop: tuple[int, ...] = ()
    templates: dict[str, str] = {}
    """Those beside the default one. A conversation with tools takes `tool_use`."""
    special_tokens: dict[str, str] = {}
    """The text of each name that a template may use, such as `pad_token`."""
    generation: JsonObject | None = None
    """The model's generation_config.json; None in a bundle from before it was recorded."""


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
        if not isinstance(text, str):
            raise SparkportError(f"Expected text, not a {type(text).__name__}. Messages need the chat template.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise SparkportError("The text is not valid Unicode. Set the terminal to UTF-8.") from None
        return list(self._tokenizer.encode(text, add_special_tokens=special).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def stream(self, after: Sequence[int] = (), shown: Sequence[str] = ()) -> TextStream:
        """A decoder of one token at a time, for what follows the tokens `after`. It hides special ones but `shown`."""
        return TextStream(self._tokenizer, self._special - set(map(self._tokenizer.token_to_id, shown)), after)

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Objects = None,
        documents: Objects = None,
        reply: bool = True,
        thinking: bool = True,
    ) -> list[int]:
        """A conversation under the model's template; with `reply`, ending where the model speaks."""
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
        """The text that `encode_chat` encodes."""
        chat = Conversation.of(messages, tools, documents)
        if (template := self.template(bool(tools))) is None:
            return "\n".join(message.content or "" for message in chat.messages)
        ids = {"bos_token": self.chat.bos, "eos_token": self.chat.eos}
        named = {name: self._tokenizer.id_to_token(i) for name, i in ids.items() if i is not None}
        named |= self.chat.special_tokens
        return template.render(chat, add_generation_prompt=reply, enable_thinking=thinking, **named)

    def template(self, tools: bool = False) -> Template | None:
        source = self.chat.templates.get("tool_use", self.chat.template) if tools else self.chat.template
        return None if source is None else compiled(source)

    def unread(self, tools: Objects, documents: Objects) -> list[str]:
        """Which of the two are given, and have no place in the chat template."""
        template, given = self.template(bool(tools)), {"tools": tools, "documents": documents}
        return [name for name, value in given.items() if value and not (template and name in template.variables)]

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    @cached_property
    def _special(self) -> frozenset[int]:
        return frozenset(i for i, token in self._tokenizer.get_added_tokens_decoder().items() if token.special)


def first_token(tokenizer: Tokenizer | None, otherwise: int | None) -> int | None:
    """The token that every chat opens with, or else the one that the tokenizer puts before every text, if any.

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
