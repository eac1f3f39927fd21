"""Read the calls that a model writes, in the forms of the families that sparkport builds."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from sparkport.runtime.language.messages import FunctionCall, Tool, ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"
MARKUP = (OPEN, CLOSE, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

_BLOCK = re.compile(rf"{OPEN}(.*?)(?:{CLOSE}|\Z)", re.DOTALL)
_KEYED = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def read_calls(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """The calls that make up `text`; none unless all of it is well-formed calls to these tools."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    blocks = [text] if _BLOCK.sub("", text).strip() else _BLOCK.findall(text)
    try:
        calls = [call for block in blocks for call in _read(block.strip(), schemas)]
    except (ValueError, RecursionError):
        return []
    if any(call.name not in schemas for call in calls):
        return []
    # Mistral's template takes ids of nine letters and digits, and no others.
    return [ToolCall(id=secrets.token_hex(5)[:9], function=call) for call in calls]


def _read(block: str, schemas: dict[str, Any]) -> list[FunctionCall]:
    if block.startswith(("{", "[")):  # Qwen and Hermes; without the tags, Llama, Mistral and a forced call
        found = json.loads(block)
        return [_from_json(call) for call in (found if isinstance(found, list) else [found])]
    if function := _FUNCTION.fullmatch(block):  # Qwen's later form
        name, pairs = function[1], _PARAMETER.findall(function[2])
    else:  # Spark and GLM
        name, pairs = _KEYED.sub("", block).strip(), _KEYED.findall(block)
    properties = schemas.get(name, {}).get("properties")
    described = properties if isinstance(properties, dict) else {}
    return [FunctionCall(name=name, arguments={key: _typed(value, described.get(key)) for key, value in pairs})]


def _from_json(call: Any) -> FunctionCall:
    if not isinstance(call, dict) or not call.keys() & {"arguments", "parameters"}:
        raise ValueError("not a call")
    return FunctionCall.model_validate({"arguments": call.get("parameters")} | call)


def _typed(text: str, schema: Any) -> Any:
    """These forms leave strings unquoted, so only the tool's schema tells the number 7 from the text."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    choices = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    types = [choice.get("type") or () for choice in choices if isinstance(choice, dict)]
    is_null = value is None and any("null" in kind for kind in types)
    return text if any("string" in kind for kind in types) and not is_null else value
