"""The chat cases: the built-in ones, or a user's file."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.markup import Markup, spelling
from sparkport.runtime.language.messages import Message, Tool
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.schema import Record
from sparkport.runtime.text import read_text

MAX_TOKENS = 512
_FORM = r'Give a JSON list, or JSON Lines, of cases such as {"prompt": "What is 2 + 2?", "expect": "\\b4\\b"}.'
_NOT_BLANK = re.compile(r"\S")
_ESCAPES = {"\b": r"\b", "\f": r"\f"}


class Case(Record):
    """A chat case: a `prompt`, or the `messages` of a whole conversation. `system` goes before either."""

    name: str = ""
    system: str | None = None
    prompt: Annotated[str, Field(min_length=1)] | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    tools: list[Tool] | None = None
    thinking: bool = True
    expect: str
    max_tokens: Annotated[int, Field(ge=1)] = MAX_TOKENS

    @property
    def conversation(self) -> list[Message]:
        system = [] if self.system is None else [Message(role="system", content=self.system)]
        return system + (self.messages or [Message(role="user", content=self.prompt)])

    @property
    def question(self) -> str:
        """The conversation as text for people to read."""
        messages = self.conversation
        if len(messages) == 1:
            return messages[0].content or ""
        return "\n".join(f"{message.role}: {message.content or '(calls a tool)'}" for message in messages)

    @model_validator(mode="after")
    def _asks(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError('it needs either "prompt" or "messages"')
        if self.conversation[-1].role == "assistant":
            raise ValueError("the last message is the assistant's, so there is nothing to answer")
        if self.system is not None and self.conversation[1].role == "system":
            raise ValueError('it has a "system" and a system message; keep one')
        for text in (self.expect, self.question):
            if escape := next((escape for character, escape in _ESCAPES.items() if character in text), None):
                raise ValueError(f"JSON reads {escape} as a control character; write \\{escape}")
        return self

    @field_validator("expect")
    @classmethod
    def _can_fail(cls, pattern: str) -> str:
        try:
            if re.search(pattern, ""):
                raise ValueError(f"{pattern!r} matches an empty answer")
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
        return pattern


class FillingCase(Case):
    """A case whose prompt fills the context, so that a long answer may find no room through no fault of the
    bundle's.
    """


EASY_CASE = Case(name="capital", prompt="What is the capital of France?", expect=r"\bParis\b")


def built_in_cases(tokenizer: Tokenizer, context: int) -> list[Case]:
    return [
        EASY_CASE,
        Case(name="product", prompt="Calculate 17 * 23. Give only the answer.", expect=_last_number(391)),
        Case(name="equation", prompt="Solve x: 3*x + 7 = 31. Give only the answer.", expect=_last_number(8)),
        _code_word_case(tokenizer, context),
    ]


def read_cases(path: Path) -> list[Case]:
    records = list(_json_values(read_text(path), path))
    records = records[0] if len(records) == 1 and isinstance(records[0], list) else records
    if not records:
        raise SparkportError(f"{path} has no cases. {_FORM}")
    cases = [Case.parse(record, f"{path}, case {number}", _FORM) for number, record in enumerate(records, 1)]
    return [case.replace(name=case.name or f"case {number}") for number, case in enumerate(cases, 1)]


def case_tokens(tokenizer: Tokenizer, case: Case) -> list[int]:
    return tokenizer.encode_chat(case.conversation, tools=case.tools, thinking=case.thinking)


def check_cases(tokenizer: Tokenizer, cases: Sequence[Case]) -> None:
    """Refuse, before long work, a case that the model's template does not take."""
    for case in cases:
        try:
            case_tokens(tokenizer, case)
        except SparkportError as error:
            raise SparkportError(f"The case {case.name!r} cannot be asked. {error}") from None


def final_answer(tokenizer: Tokenizer, prompt: Sequence[int], output: Sequence[int]) -> str:
    """Return the text that follows the thinking, which the prompt's template may have opened."""
    thought = tokenizer.dialect.thought
    opening, shown = thought.open.strip(), spelling(Markup(thought=thought))
    asked, text = (tokenizer.decode(tokens, shown) for tokens in (prompt, output))
    if thought.close not in text and (opening in text or asked.rstrip().endswith(opening)):
        return ""
    for marker in thought.dropped:
        text = text.replace(marker, "")
    return text.rpartition(thought.close)[2].strip()


def _json_values(text: str, path: Path) -> Iterator[Any]:
    """Yield the JSON values of a text one after another, so that an error gives its place in JSON and JSON Lines
    alike.
    """
    decoder, at = json.JSONDecoder(), 0
    while start := _NOT_BLANK.search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise SparkportError(f"{path} is not valid JSON: {error}. {_FORM}") from None
        yield value


def _last_number(number: int) -> str:
    """Return a pattern for an answer whose last number is `number`, since an earlier one may be only a step on the
    way.
    """
    return rf"(?<![\d.-]){number}(\.0+)?\D*$"


def _code_word_case(tokenizer: Tokenizer, context: int) -> Case:
    def case(lines: int) -> Case:
        notes = [f"Shelf {i + 1} holds {i * 7 % 23 + 2} boxes." for i in range(lines)]
        notes.insert(lines // 2, "The code word is replaced by WALNUT.")
        prompt = " ".join(["The code word is COBALT.", *notes, "What is the code word now? Give only the word."])
        return FillingCase(name="code word", prompt=prompt, expect=r"(?is)\bWALNUT\b(?!.*\bCOBALT\b)")

    room = context - min(MAX_TOKENS, context // 4)
    return case(bisect_right(range(1, room // 4), room, key=lambda lines: len(case_tokens(tokenizer, case(lines)))))
