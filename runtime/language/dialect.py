"""All that a host must know of a model to write its prompts and read its answers, with no knowledge of families."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from sparkport.runtime.language.markup import Markup, Thought, markup_of, spelling
from sparkport.runtime.language.messages import Conversation
from sparkport.runtime.language.template import TemplateRefused

_TAG = re.compile(r"[<\[].+[>\]]")
_NOTHING = {"type": "object", "properties": {}}


class Dialect(Markup):
    version: Literal[1] = 1
    thought: Thought
    control: tuple[str, ...]
    """The tokens that give a chat its structure, and that a user's text must not become."""
    tools_in: Literal["variable", "system"] | None
    """Where the template looks for tools: in `tools`, or as JSON text under that key of the system message."""
    shows_calls: bool
    shows_results: bool
    """Whether the template writes an assistant's earlier calls, and a tool's messages."""


def describe(source: str, added: Mapping[str, bool], own: Markup | None, render: Callable[..., str]) -> Dialect:
    """Work out the dialect from the template's `source`, and by trying it. `added` says which tokens are special."""

    def rendered(*messages: Mapping[str, Any], tools: Any = None) -> str:
        try:
            return render(Conversation.of(messages, tools))
        except TemplateRefused:
            return ""

    tools = [{"type": "function", "function": {"name": "trial_tool", "description": "Try.", "parameters": _NOTHING}}]
    asked, call = {"role": "user", "content": "Hi"}, {"id": "123456789", "function": {"name": "trial_call"}}
    result = {"role": "tool", "tool_call_id": call["id"], "name": "trial_tool", "content": "trial_result"}
    in_variable = rendered(asked, tools=tools)
    in_system = rendered({"role": "system", "content": "Hi", "tools": "trial_tool"}, asked)
    called = rendered(asked, {"role": "assistant", "content": "", "tool_calls": [call]}, result, tools=tools)
    markup = markup_of(lambda sign: sign in source or sign in added, own)
    # Spark's role tags are not special tokens, and some of Gemma's added tokens are ordinary text.
    used = source + in_variable + in_system + called + spelling(markup)
    return Dialect(
        **dict(markup),
        control=tuple(
            token for token, special in added.items() if special or (_TAG.fullmatch(token) and token in used)
        ),
        tools_in="variable" if "trial_tool" in in_variable else "system" if "trial_tool" in in_system else None,
        shows_calls="trial_call" in called,
        shows_results="trial_result" in called,
    )
