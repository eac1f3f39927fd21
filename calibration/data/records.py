"""The forms that a data set's records take, each as a text or as a conversation."""

import json
from typing import Any

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.messages import Conversation

_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question", "input")
_ANSWERS = ("response", "output", "completion", "answer")
_CONTEXTS = ("input", "context")
COLUMNS = frozenset(("text", "system", "tools", "documents", *_CHATS, *_QUESTIONS, *_ANSWERS, *_CONTEXTS))

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_FIX = 'Give each record "text", "messages" in OpenAI\'s form, "prompt" and "response", or "instruction" and "output".'


def text_of(record: Any) -> str | None:
    text = record.get("text") if isinstance(record, dict) else None
    return text if isinstance(text, str) else None


def check_form(record: Any, where: str) -> None:
    """Refuse a record of no known form. This is quick enough for every record of a large file."""
    if isinstance(record, dict):
        if text_of(record) is not None or _key(record, _CHATS) or (_key(record, _QUESTIONS) and _key(record, _ANSWERS)):
            return
        present = ", ".join(json.dumps(key) for key in list(record)[:8] if record[key] is not None) or "no value"
        raise SparkportError(f"{where} has {present}, and is no text or chat. {_FIX}")
    if not isinstance(record, list):
        raise SparkportError(f"{where} is not a JSON object. {_FIX}")


def conversation_of(record: Any, where: str) -> Conversation:
    """Return the conversation in a record that passed `check_form` and is not a text."""
    fields = {"messages": record} if isinstance(record, list) else record
    chat = _key(fields, _CHATS)
    messages = _parsed(fields[chat]) if chat else _exchange(fields)
    if isinstance(messages, list):
        messages = [_message(message) for message in messages]
        roles = [message.get("role") for message in messages if isinstance(message, dict)]
        if fields.get("system") and "system" not in roles:
            messages.insert(0, {"role": "system", "content": fields["system"]})
    tools, documents = (_parsed(fields.get(key)) or None for key in ("tools", "documents"))
    if isinstance(tools, list):  # ShareGPT lists bare functions
        tools = [{"type": "function", "function": t} if isinstance(t, dict) and "name" in t else t for t in tools]
    return Conversation.parse({"messages": messages, "tools": tools, "documents": documents}, where.rstrip(","), _FIX)


def _key(record: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if record.get(name) is not None), None)


def _parsed(value: Any) -> Any:
    """Parse a nested value that a table keeps as JSON text. Any other is left for the schema to refuse."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _exchange(fields: dict[str, Any]) -> list[Any]:
    asked = _key(fields, _QUESTIONS)
    question, answer = fields[asked or ""], fields[_key(fields, _ANSWERS) or ""]
    if isinstance(question, str):
        context = [
            fields[key] for key in _CONTEXTS if key != asked and isinstance(fields.get(key), str) and fields[key]
        ]
        question = "\n\n".join([question, *context])
    if isinstance(answer, int | float):
        answer = json.dumps(answer)
    sides = (("user", question), ("assistant", answer))
    return [t for role, side in sides for t in (side if isinstance(side, list) else [{"role": role, "content": side}])]


def _message(message: Any) -> Any:
    """Return a message in OpenAI's form, converting ShareGPT's keys and roles."""
    if not isinstance(message, dict):
        return message
    if message.get("role") is None and "from" in message and "value" in message:
        message = {"role": message["from"], "content": message["value"]}
    role = message.get("role")
    if role == "function_call":
        calls = _parsed(message.get("content"))
        calls = calls if isinstance(calls, list) else [calls]
        return {"role": "assistant", "tool_calls": [{"function": call} for call in calls]}
    return message | {"role": _ROLES.get(role, role)} if isinstance(role, str) else message
