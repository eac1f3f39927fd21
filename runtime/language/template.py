"""A chat template, rendered as transformers renders it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
import jinja2.sandbox

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.messages import Conversation


class TemplateRefused(SparkportError):
    """The template is sound, and cannot render this conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """The `{% generation %}` tag, which marks the assistant's tokens for training and changes no text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_DATE: ContextVar[datetime | None] = ContextVar("date", default=None)


@contextmanager
def on_date(date: datetime) -> Iterator[None]:
    """Make templates take this date for today's within the block."""
    token = _DATE.set(date)
    try:
        yield
    finally:
        _DATE.reset(token)


def _strftime_now(form: str) -> str:
    return (_DATE.get() or datetime.now()).strftime(form)


_SANDBOX = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals |= {"raise_exception": _refuse, "strftime_now": _strftime_now}


class Template:
    def __init__(self, source: str) -> None:
        try:
            self._program = _SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SparkportError(f"The chat template failed at line {error.lineno}: {error}. Correct it.") from None
        self.variables = jinja2.meta.find_undeclared_variables(_SANDBOX.parse(source))
        self._knows_developer = "developer" in source

    def render(self, chat: Conversation, variables: dict[str, Any]) -> str:
        messages = [message.for_template() for message in chat.messages]
        for message in messages:
            if message["role"] == "developer" and not self._knows_developer:  # OpenAI's newer name for it
                message["role"] = "system"
        variables = variables | {"tools": chat.tools, "documents": chat.documents}
        try:
            return self._run(variables | {"messages": messages})
        except TemplateRefused:
            if all("content" in message for message in messages):
                raise
            # Many templates join strings, and so cannot take a message without content.
            return self._run(variables | {"messages": [{"content": "", **message} for message in messages]})

    def _run(self, variables: dict[str, Any]) -> str:
        try:
            return self._program.render(variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateRefused(f"The chat template failed: {error}. Check it and the messages' roles.") from None


compiled = lru_cache(16)(Template)
parse = _SANDBOX.parse
