"""The chat cases: the built-in ones, or a user's file."""

import json
import re
from bisect import bisect_right
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.tokenizer import Tokenizer
from sparkport.runtime.schema import Record
from sparkport.runtime.text import read_text

MAX_TOKENS = 512
_FORM = 'Give a JSON list, or JSON Lines, of {"prompt": "...", "expect": "a regular expression"}.'
_THINKING, _THOUGHT = "<think>", "</think>"


class Case(Record):
    name: str = ""
    prompt: Annotated[str, Field(min_length=1)]
    expect: str
    max_tokens: Annotated[int, Field(ge=1)] = MAX_TOKENS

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
    """Its prompt was made to fill the context, so a long answer may find no room through no fault of the bundle's."""


EASY_CASE = Case(name="capital", prompt="What is the capital of France?", expect=r"\bParis\b")


def built_in_cases(tokenizer: Tokenizer, context: int) -> list[Case]:
    return [
        EASY_CASE,
        Case(name="product", prompt="Calculate 17 * 23. Give only the answer.", expect=_last_number(391)),
        Case(name="equation", prompt="Solve x: 3*x + 7 = 31. Give only the answer.", expect=_last_number(8)),
        _code_word_case(tokenizer, context),
    ]


def read_cases(path: Path) -> list[Case]:
    text = read_text(path)
    try:
        try:
            data = json.loads(text)
        except ValueError:
            data = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise SparkportError(f"{path} is not valid JSON: {error}. {_FORM}") from None
    records = data if isinstance(data, list) else [data]
    if not records:
        raise SparkportError(f"{path} has no cases. {_FORM}")
    cases = [Case.parse(record, f"{path}, case {number}", _FORM) for number, record in enumerate(records, 1)]
    return [case.replace(name=case.name or f"case {number}") for number, case in enumerate(cases, 1)]


def chat_tokens(tokenizer: Tokenizer, prompt: str) -> list[int]:
    return tokenizer.encode_chat([{"role": "user", "content": prompt}])


def final_answer(prompt: str, output: str) -> str:
    """What follows the thinking. `prompt` is as templated, since a template may open the thinking itself."""
    if _THOUGHT in output:
        return output.rpartition(_THOUGHT)[2].strip()
    return "" if _THINKING in output or prompt.rstrip().endswith(_THINKING) else output.strip()


def _last_number(number: int) -> str:
    """A number that is only met on the way to another is not the answer."""
    return rf"(?<![\d.-]){number}(\.0+)?\D*$"


def _code_word_case(tokenizer: Tokenizer, context: int) -> Case:
    def prompt(lines: int) -> str:
        notes = [f"Shelf {i + 1} holds {i * 7 % 23 + 2} boxes." for i in range(lines)]
        notes.insert(lines // 2, "The code word is replaced by WALNUT.")
        return " ".join(["The code word is COBALT.", *notes, "What is the code word now? Give only the word."])

    room = context - min(MAX_TOKENS, context // 4)
    lines = bisect_right(range(1, room // 4), room, key=lambda lines: len(chat_tokens(tokenizer, prompt(lines))))
    return FillingCase(name="code word", prompt=prompt(lines), expect=r"(?is)\bWALNUT\b(?!.*\bCOBALT\b)")
