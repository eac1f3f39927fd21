"""A model's dialect as the regular expressions with which a client reads an answer.

Each means the same in Python, Java and .NET, and is searched for in what is left of the text.
"""

import re
from collections.abc import Iterable

from sparkport.runtime.language.dialect import Dialect
from sparkport.runtime.language.markup import CallForm, spelling
from sparkport.runtime.schema import Record

_START, _END, _NEVER = r"(?s)\A\s*", r"(?![\s\S])", r"(?!)"


class Form(Record):
    """A way to write calls. `open` captures the name, which is empty where JSON holds it."""

    tagged: bool
    open: str
    argument: str | None
    """The pattern that captures a key and its unquoted value. Without it, JSON follows `open`."""
    unquoted: str
    """The pattern that captures, in one of two groups, a string or a key that must be quoted to make that JSON."""
    close: str


class Reading(Record):
    control: dict[str, str]
    """The tokens that must stay text in a message, by its role."""
    opened: str
    """The pattern of a prompt that leaves the model inside a thought, which `thought_open` would begin."""
    thought_open: str
    thought: str
    dropped: str
    unfinished: str
    """The pattern of a text's end that may become a marker."""
    calling: str
    """The pattern of a place where a call may begin."""
    calls: list[Form]


def reading_of(dialect: Dialect) -> Reading:
    opening, closing, dropped = dialect.thought.open.strip(), dialect.thought.close, dialect.thought.dropped
    tags, spelt = [form.open for form in dialect.calls if form.open], spelling(dialect)
    starts = {marker[:length] for marker in (opening, closing, *dropped, *tags) for length in range(1, len(marker))}
    echoed = _any(token for token in dialect.control if token not in spelt)
    return Reading(
        control={"user": _any(dialect.control), "tool": _any(dialect.control), "assistant": echoed},
        opened=rf"{_literal(opening)}\s*{_END}",
        thought_open=opening,
        thought=rf"{_START}{_literal(opening)}\s*(.*?)\s*(?:{_literal(closing)}|{_END})",
        dropped=_any(dropped),
        unfinished=_any(starts) + _END,
        calling=rf"{_START}[\[{{]|{_any(tags)}",
        calls=[_form(form) for form in dialect.calls],
    )


def _form(form: CallForm) -> Form:
    quote = _literal(form.quote or "")
    closing = "".join(rf"\s*(?:{_literal(marker)}|{_END})" for marker in form.close.split())
    return Form(
        tagged=bool(form.open),
        open=_START + _literal(form.open) + (form.name or "()"),
        argument=form.argument and _START + form.argument,
        unquoted=rf'(?s){quote}(.*?){quote}|(?<=[{{,])\s*([^\s{{}}\[\],:"<]+)\s*(?=:)' if quote else _NEVER + "()()",
        close=r"\A" + closing,
    )


def _any(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(_literal, sorted(texts, key=lambda text: (-len(text), text)))) or _NEVER})"


def _literal(text: str) -> str:
    return re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text)
