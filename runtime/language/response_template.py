"""A checkpoint's own description of its answers: the `response_template` of transformers."""

import re
from typing import Any

from sparkport.runtime.language.markup import CallForm, Markup, Thought
from sparkport.runtime.progress import note

# The characters at the start of a pattern that stand for themselves.
_LITERAL = re.compile(r"(?:(?:\\[\Wn]|[^\\.^$*+?{}\[\]|()])(?![*+?{]))+")


def own_markup(template: Any) -> Markup | None:
    """Translate a `response_template`. One that has no translation gets a warning, and the family's markup serves."""
    if template is None:
        return None
    try:
        fields = template["fields"]
        thinking = next((fields[name] for name in ("reasoning_content", "thinking") if name in fields), None)
        thought = Thought(open=_openings(thinking)[0][0], close=_close(thinking)) if thinking else None
        return Markup(thought=thought, calls=_call_forms(fields["tool_calls"]) if "tool_calls" in fields else ())
    except (ValueError, LookupError, TypeError, AttributeError, re.error) as error:
        cause = error if type(error) is ValueError else "it is malformed"
        note(f"Warning: the tokenizer's response_template is not used, since {cause}. The usual markers are read.")
        return None


def _call_forms(field: dict[str, Any]) -> tuple[CallForm, ...]:
    content, options = field.get("content"), field.get("content_args", {})
    if content not in ("json", "xml-inline"):
        raise ValueError(f"its calls are of the kind {content!r}")
    argument = _numbered(options["tag_pattern"], "key", "value") if content == "xml-inline" else None
    quote = next((opening for opening, _ in options.get("string_delims", ())), None)
    form = CallForm(open="", close=_close(field), argument=argument, quote=quote)
    return tuple(
        form.replace(open=text, name=_numbered(rest, "name") if argument or "(?P<" in rest else None)
        for text, rest in _openings(field)
    )


def _openings(field: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each marker that opens a field, with the pattern that follows it."""
    if "open" in field:
        return [(text, "") for text in ([field["open"]] if isinstance(field["open"], str) else field["open"])]
    return [_split_literal(field["open_pattern"].removeprefix(r"\s*"))]


def _close(field: dict[str, Any]) -> str:
    if "close_pattern" not in field:
        return str(close if isinstance(close := field.get("close", ""), str) else close[0])
    text, rest = _split_literal(field["close_pattern"].replace(r"\s*", " "))
    if rest:
        raise ValueError(f"{field['close_pattern']!r} is more than a marker")
    return text.strip()


def _split_literal(pattern: str) -> tuple[str, str]:
    if not (literal := _LITERAL.match(pattern)):
        raise ValueError(f"{pattern!r} does not start with a marker")
    return re.sub(r"\\(.)", r"\1", literal[0].replace(r"\n", "\n")), pattern[literal.end() :]


def _numbered(pattern: str, *groups: str) -> str:
    compiled = re.compile(pattern)
    if compiled.groups != len(groups) or tuple(compiled.groupindex) != groups:
        raise ValueError(f"{pattern!r} has other groups than {' and '.join(groups)}")
    return re.sub(r"\(\?P<\w+>", "(", pattern)
