"""Read the tool calls that a model writes, in any form that `CallForm` can describe."""

import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sparkport.runtime.language.json_schema import allows
from sparkport.runtime.language.markup import CallForm
from sparkport.runtime.language.messages import FunctionCall, ToolCall

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them
_BARE_START = re.compile(r'(\[\s*)?(\{\s*("|\Z)|\Z)')


class Unfinished(Exception):
    """The text is not a whole call yet, but more text may make it one."""


def read_calls(
    text: str, form: CallForm, schemas: Mapping[str, Any], finish: str | None
) -> tuple[list[ToolCall], int] | None:
    """Return the calls at the start of `text` and their length, or None if it does not start with calls to these tools.

    `finish` says why the answer ended, and is None until it has.
    """
    if not (text.startswith(form.open) if form.open else _BARE_START.match(text)):
        return None
    try:
        found, rest = _body(text[len(form.open) :], form, schemas)
        rest = _after_close(rest, form, finish)
    except (ValueError, RecursionError):
        if finish:
            return None
        raise Unfinished from None
    try:
        calls = [_call(call) for call in (found if isinstance(found, list) else [found])]
    except (ValueError, RecursionError):
        return None
    if not calls or any(call.name not in schemas for call in calls):
        return None
    # Mistral's template takes ids of nine letters and digits, and no others.
    return [ToolCall(id=secrets.token_hex(5)[:9], function=call) for call in calls], len(text) - len(rest)


def _body(text: str, form: CallForm, schemas: Mapping[str, Any]) -> tuple[Any, str]:
    if form.name is None:
        return _json_prefix(text)
    named = _match(form.name, text)
    name, text, arguments = named[1], text[named.end() :], {}
    if form.argument:
        while pair := re.match(form.argument, text := text.lstrip(), re.DOTALL):
            arguments[pair[1]], text = _typed(pair[1], pair[2], schemas.get(name, {})), text[pair.end() :]
    else:
        arguments, text = _quoted_object(text, form.quote, form.close) if form.quote else _json_prefix(text)
    return {"name": name, "arguments": arguments}, text


def _after_close(text: str, form: CallForm, finish: str | None) -> str:
    for marker in form.close.split():
        if not text.strip() and (finish == "stop" or (finish and not form.argument)):
            return ""  # but where tags hold the arguments, an answer that was cut short may lack some
        text = text[_match(r"\s*" + re.escape(marker), text).end() :]
    return text


def _json_prefix(text: str) -> tuple[Any, str]:
    value, end = json.JSONDecoder(strict=False).raw_decode(text := text.lstrip())
    return value, text[end:]


def _quoted_object(text: str, quote: str, close: str) -> tuple[Any, str]:
    quote, close = re.escape(quote), re.escape(close)
    body = _match(rf"(?:{quote}.*?{quote}|(?!{close}|{quote}).)*+", text)[0]

    def as_json(part: re.Match[str]) -> str:
        string = part[1] if part[1] is not None else part[2]
        return _PYTHON_CONSTANTS.get(part[0], part[0]) if string is None else json.dumps(string)

    bare_key = rf'(?<=[{{,])\s*+((?:(?!{quote})[^{{}}\[\],:"])+?)\s*(?=:)'
    parts = rf'{quote}(.*?){quote}|"(?:\\.|[^"\\])*"|{bare_key}|True|False|None'
    return json.loads(re.sub(parts, as_json, body, flags=re.DOTALL)), text[len(body) :]


def _match(pattern: str, text: str) -> re.Match[str]:
    if not (match := re.match(pattern, text, re.DOTALL)):
        raise ValueError(f"the text does not start with {pattern}")
    return match


def _call(call: Any) -> FunctionCall:
    if not isinstance(call, dict) or not call.keys() & {"arguments", "parameters"}:
        raise ValueError("this JSON is not a call")
    # Python reads NaN and lone surrogates, which no client could.
    json.dumps(call, allow_nan=False, ensure_ascii=False).encode()
    return FunctionCall.model_validate({"arguments": call.get("parameters")} | call)


def _typed(key: str, text: str, schema: dict[str, Any]) -> Any:
    """Return an argument's value. Strings are unquoted here, so only the schema tells the number 7 from the text."""
    with suppress(ValueError):
        value = json.loads(_PYTHON_CONSTANTS.get(text.strip(), text))
        if not allows(schema, key, text):
            return value
        untyped = allows(schema, key, []) and allows(schema, key, {})
        stays_text = isinstance(value, str) or (type(value) in (int, float) and not untyped)
        if allows(schema, key, value) and not stays_text:
            json.dumps(value, allow_nan=False)
            return value
    return text
