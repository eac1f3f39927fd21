"""The one schema of a conversation, wherever it comes from: OpenAI's."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from sparkport.runtime.schema import Record

Role = Literal["system", "developer", "user", "assistant", "tool"]
JsonObject = dict[str, JsonValue]

_FORM = '{"role": "user", "content": "..."}'
_ROLE_NAMES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "function": "tool"}
_REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")


class _Open(Record):
    """A record whose further keys go to the chat template, as they do in transformers."""

    model_config = ConfigDict(extra="allow")


def _arguments(raw: Any) -> Any:
    """Parse a call's arguments, which OpenAI sends as JSON text and templates take as an object."""
    try:
        return json.loads(raw or "{}") if isinstance(raw, str) else raw
    except (ValueError, RecursionError):
        raise ValueError("the arguments of a call must be a JSON object, or the text of one") from None


class FunctionCall(Record):
    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: Annotated[JsonObject, BeforeValidator(_arguments)] = {}


class ToolCall(_Open):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


def _role(raw: Any) -> Any:
    if isinstance(raw, str) and raw not in get_args(Role):
        meant = _ROLE_NAMES.get(raw.lower(), raw.lower().strip())
        choices = repr(meant) if meant in get_args(Role) else "one of " + ", ".join(get_args(Role))
        raise ValueError(f"there is no role {raw!r}; write {choices}")
    return raw


def _joined(content: Any) -> Any:
    if not isinstance(content, list | tuple):
        return content
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('the model reads text alone, so each part must be {"type": "text", "text": "..."}')
    return "".join(part["text"] for part in content)


class Message(_Open):
    role: Annotated[Role, BeforeValidator(_role)]
    content: Annotated[str | None, BeforeValidator(_joined)] = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _well_formed(cls, raw: Any) -> Any:
        fields = raw.model_dump() if isinstance(raw, BaseModel) else raw  # such as an OpenAI client's answer
        if not isinstance(fields, Mapping):
            raise ValueError(f"a message is an object such as {_FORM}, not a {type(raw).__name__}")
        if "role" not in fields and "from" in fields:
            raise ValueError('this is ShareGPT\'s form; write "role" for "from" and "content" for "value"')
        if fields.get("function_call"):
            raise ValueError('"function_call" is the old form; write "tool_calls"')
        if "content" not in fields and not fields.get("tool_calls"):
            wrong = next((key for key in ("text", "value", "message", "parts") if key in fields), None)
            raise ValueError(f'write "content" for "{wrong}"' if wrong else 'the message has no "content"')
        reasoning = next((fields[name] for name in _REASONING_NAMES if fields.get(name) is not None), None)
        return {**fields, "reasoning_content": reasoning, "tool_calls": fields.get("tool_calls") or None}

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError("only the assistant's messages may have tool calls or null content")
        return self

    def for_template(self) -> JsonObject:
        """Return the message as transformers passes it on: with no nulls, and the reasoning under both names."""
        thinking = {} if self.reasoning_content is None else {"thinking": self.reasoning_content}
        return thinking | self.model_dump(exclude_none=True)


def _a_function(tool: JsonObject) -> JsonObject:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool is {"type": "function", "function": {"name": "...", "parameters": {...}}}')
    if not isinstance(function.get("parameters") or {}, dict):
        raise ValueError("a tool's parameters are a JSON schema, which is an object")
    return tool


# It stays as it was written, since templates print it and the order of its keys is part of the prompt.
Tool = Annotated[dict[str, Any], AfterValidator(_a_function)]
Messages = Sequence[Message | Mapping[str, Any]]
Objects = Sequence[Mapping[str, Any]] | None


class Conversation(Record):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[Tool] | None = None
    documents: list[JsonObject] | None = None

    @classmethod
    def of(cls, messages: Messages, tools: Objects = None, documents: Objects = None) -> Self:
        fields = {"messages": messages, "tools": tools or None, "documents": documents or None}
        return cls.parse(fields, "The conversation", f"Give a list of messages in OpenAI's form, such as [{_FORM}].")
