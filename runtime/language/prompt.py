"""Write a chat's prompt so that the model sees all of it, and so that a user's text stays text."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.dialect import Dialect
from sparkport.runtime.language.markup import CallForm, spelling
from sparkport.runtime.language.messages import Conversation, JsonObject, Message
from sparkport.runtime.language.tokenizer import ESCAPE, Tokenizer

_END = "\ufdd1 "


def chat_prompt(
    tokenizer: Tokenizer,
    chat: Conversation,
    variables: JsonObject,
    *,
    parse_special: bool = False,
    continue_final_message: bool = False,
) -> list[int]:
    """Return the prompt's tokens. `variables` go to the template."""
    dialect, templated = tokenizer.dialect, tokenizer.template(bool(chat.tools)) is not None
    chat = _in_shown_forms(chat if parse_special else _escaped_chat(chat, dialect), dialect)
    text = _left_open(tokenizer, chat, variables) if continue_final_message else tokenizer.render(chat, variables)
    return tokenizer.encode(text, special=not templated, escaped=not parse_special and ESCAPE in text)


def _escaped_chat(chat: Conversation, dialect: Dialect) -> Conversation:
    """Break up the control tokens in all but the system messages, which are the developer's own.

    An assistant may repeat what a user wrote, so its text keeps only the markers of thoughts and calls.
    """
    written, markers = repr(chat.model_dump()), spelling(dialect)
    if not (control := [token for token in dialect.control if repr(token)[1:-1] in written]):
        return chat
    fields = chat.model_dump(exclude_none=True)
    escaped = _escaped(fields, control)
    for message, original in zip(escaped["messages"], fields["messages"], strict=True):
        if original["role"] in ("system", "developer"):
            message |= original
        elif original["role"] == "assistant":
            message["content"] = _escaped(original.get("content"), [token for token in control if token not in markers])
    return Conversation.model_validate(escaped)


def _escaped(value: Any, control: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {_escaped(key, control): _escaped(item, control) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, control) for item in value]
    for token in control if isinstance(value, str) else ():
        value = value.replace(token, token[0] + ESCAPE + token[1:])
    return value


def _in_shown_forms(chat: Conversation, dialect: Dialect) -> Conversation:
    """Move the tools, calls and results that the template would drop to where it shows them."""
    messages = chat.messages
    if not dialect.shows_calls:
        messages = [_calls_in_content(message, dialect.calls) for message in messages]
    if not dialect.shows_results:
        messages = list(_results_from_the_user(messages))
    if chat.tools and dialect.tools_in == "system":
        if messages[0].role not in ("system", "developer"):
            messages = [Message(role="system", content=""), *messages]
        messages = [messages[0].replace(tools=_json([tool["function"] for tool in chat.tools])), *messages[1:]]
    return chat.replace(messages=messages)


def _calls_in_content(message: Message, forms: Sequence[CallForm]) -> Message:
    if not message.tool_calls:
        return message
    form = next(form for form in forms if form.name is None)
    calls = [call.function.model_dump() for call in message.tool_calls]
    written = [form.open + _json(body) + form.close for body in ([calls] if form.listed else calls)]
    return message.replace(content="\n".join(filter(None, [message.content, *written])), tool_calls=None)


def _results_from_the_user(messages: Sequence[Message]) -> Iterator[Message]:
    for role, run in itertools.groupby(messages, lambda message: message.role):
        if role == "tool":
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            yield Message(role="user", content="\n".join(results))
        else:
            yield from run


def _left_open(tokenizer: Tokenizer, chat: Conversation, variables: JsonObject) -> str:
    """Render the chat up to the end of its last message's text. A template that trims that text trims it here too."""
    *earlier, final = chat.messages
    if final.content is None:
        raise SparkportError("continue_final_message is set, but the last message has no content. Give it some.")
    marked = chat.replace(messages=[*earlier, final.replace(content=final.content + _END)])
    before, found, after = tokenizer.render(marked, variables | {"add_generation_prompt": False}).rpartition(_END[0])
    if not found:
        raise SparkportError("The chat template leaves the last message out, so it cannot be continued. Change it.")
    return before if after.startswith(" ") else before.rstrip()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
