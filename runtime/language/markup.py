"""How each family marks its thinking and its tool calls, as data that a package's clients read too.

Patterns have numbered groups only, and their dot matches a line break, so Java and .NET read them as Python does.
"""

from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from sparkport.runtime.schema import Record


class Thought(Record):
    open: Annotated[str, Field(pattern=r"\S")]
    close: Annotated[str, Field(pattern=r"\S")]
    dropped: tuple[str, ...] = ()
    """Markers around the answer that follows a thought, which are no part of it."""


class CallForm(Record):
    open: str
    """The opening marker. It is empty for bare JSON, which counts only at the start of an answer or after a call."""
    close: str = ""
    """The closing marker, in which white space stands for any. It may be missing at the end of an answer."""
    name: str | None = None
    """The pattern that follows `open` and captures the name. Without it, JSON holds the names and the arguments."""
    argument: str | None = None
    """The pattern that captures a key and its unquoted value. Without it, the arguments are a JSON object."""
    quote: str | None = None
    """The marker on both sides of a string, in an object whose keys are bare."""
    listed: bool = False
    """Whether the model writes all its calls as one JSON list. Either way is read."""


class Markup(Record):
    thought: Thought | None = None
    calls: tuple[CallForm, ...] = ()


THINK = Thought(open="<think>", close="</think>")
BARE_JSON = CallForm(open="")  # Llama 3, and every forced call

# A model has a row if its template or its added tokens have the row's key.
_THOUGHTS = {
    "<channel|>": Thought(open="<|channel>thought\n", close="<channel|>"),  # Gemma 4
    "[THINK]": Thought(open="[THINK]", close="[/THINK]"),  # Magistral, Ministral 3
    "Here is my thought process:": Thought(open="Here is my thought process:", close="Here is my response:"),
    "<response></response>": THINK.replace(dropped=("<response>", "</response>")),  # Granite 3.2 above, and 3.3
}
_CALLS = {
    "<tool_call|>": CallForm(open="<|tool_call>", close="<tool_call|>", name=r"call:([^{\s]+)", quote='<|"|>'),
    "[ARGS]": CallForm(open="[TOOL_CALLS]", name=r"\s*([^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"),  # newer Mistrals
    "[TOOL_CALLS]": CallForm(open="[TOOL_CALLS]", listed=True),
    "<|/tool|>": CallForm(open="<|tool_call|>", close="<|/tool_call|>", listed=True),  # Phi-4-mini
    "<|tool_call|>": CallForm(open="<|tool_call|>", listed=True),  # Granite 3
}
# Models of every family are tuned to write these, often with no sign of it in their files.
_TAGGED = CallForm(open="<tool_call>", close="</tool_call>")
_COMMON_CALLS = (
    _TAGGED,  # Qwen2.5, Qwen3, SmolLM3, Granite 4
    _TAGGED.replace(  # Qwen3-Coder
        close="</function> </tool_call>",
        name=r"\s*<function=([^>\n]+)>",
        argument=r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>",
    ),
    _TAGGED.replace(name=r"\s*([^<\s]+)", argument=r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),  # Spark
    BARE_JSON,
)


def markup_of(has: Callable[[str], bool], own: Markup | None) -> Markup:
    """Return a model's markup: the checkpoint's `own` description first, then that of the markers that it `has`."""
    own = own or Markup()
    thought = own.thought or next((thought for sign, thought in _THOUGHTS.items() if has(sign)), THINK)
    calls = dict[tuple[str, str | None], CallForm]()
    for form in (*own.calls, *(form for sign, form in _CALLS.items() if has(sign)), *_COMMON_CALLS):
        calls.setdefault((form.open, form.name), form)  # of two that start alike, the first says how a call ends
    return Markup(thought=thought, calls=tuple(calls.values()))


def spelling(markup: Markup) -> str:
    """Return all the markers as one text, in which to look for a token."""
    thought = [markup.thought.open, markup.thought.close, *markup.thought.dropped] if markup.thought else []
    calls = [text for form in markup.calls for text in (form.open, form.close, form.name, form.argument, form.quote)]
    return " ".join(text.replace("\\", "") for text in (*thought, *calls) if text)
