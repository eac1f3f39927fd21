"""OpenAI's Responses API without stored state: a chat request in another form, and its answer as a list of items."""

import itertools
import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from sparkport.runtime.generate.language_model import LanguageModel
from sparkport.runtime.language.json_schema import as_dict, as_list
from sparkport.runtime.language.messages import JsonObject
from sparkport.runtime.serve.answers import ChatAnswer, Json
from sparkport.runtime.serve.errors import Refusal
from sparkport.runtime.serve.requests import Body, ChatRequest, Effort, MaxTokens, Part

_STORED = ("previous_response_id", "conversation", "prompt", "background")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text")


class Reasoning(Part):
    effort: Effort | None = None


class Text(Part):
    format: JsonObject = {"type": "text"}


def _items(raw: Any) -> Any:
    return [{"role": "user", "content": raw}] if isinstance(raw, str) else raw


class ResponsesRequest(Body):
    """The body of a Responses request. Its other fields, such as `temperature`, are those of a chat request."""

    model_config = ConfigDict(extra="allow")

    input: Annotated[list[JsonObject], BeforeValidator(_items)]
    instructions: str = ""
    max_output_tokens: MaxTokens = None
    tools: list[JsonObject] = []
    tool_choice: str | JsonObject = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    top_logprobs: Literal[0] = 0
    # These concern hosted tools, encrypted thoughts and a context that overflows, which is an error here.
    include: list[Annotated[str, Field(pattern=r"^(reasoning|\w+_call(_output)?|message\.input_image)\.")]] = []
    max_tool_calls: int | None = None
    truncation: Literal["disabled", "auto"] = "disabled"

    def as_chat(self) -> ChatRequest:
        fields = {name: value for name, value in (self.model_extra or {}).items() if value or name not in _STORED}
        if stored := next((name for name in _STORED if name in fields), None):
            raise Refusal(400, f"{stored}: this server stores nothing. Send the whole chat as input.", param=stored)
        form, choice = self.text.format, self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            choice = {"allowed_tools": choice | {"tools": [*map(_tool, map(as_dict, as_list(choice.get("tools"))))]}}
        elif isinstance(choice, dict):
            choice = _tool(choice)
        fields |= {
            "messages": _messages(self.instructions, self.input),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [*map(_tool, self.tools)],
            "tool_choice": choice,
            "response_format": {"type": form.get("type"), "json_schema": form if "schema" in form else None},
            "reasoning_effort": self.reasoning.effort,
        }
        return ChatRequest.model_validate(fields)


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise Refusal(400, "tools: this server runs no tools of its own. Give only functions.", param="tools")
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    return {"type": "function", "function": function}


def _messages(instructions: str, items: list[Json]) -> list[Json]:
    """Join the thought, text and calls of each assistant's turn in one message, as templates expect."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        message = _message(item)
        role, earlier = message["role"], messages[-1] if messages else {}
        if role == earlier.get("role") == "assistant":
            for key in message.keys() - {"role"}:
                earlier[key] = earlier[key] + message[key] if key in earlier else message[key]
        elif role in ("system", "developer") and instructions and len(messages) == 1:
            earlier["content"] += "\n\n" + message["content"]
        else:
            messages.append({"content": ""} | message)
    return messages


def _message(item: Json) -> Json:
    match item.get("type") or "message":
        case "message":
            return {"role": item.get("role"), "content": _text(item.get("content"))}
        case "reasoning":
            return {"role": "assistant", "reasoning_content": _text(item.get("content") or "")}
        case "function_call":
            return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": item}]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": _text(item.get("output"))}
    kinds = "message, reasoning, function_call or function_call_output"
    raise Refusal(400, f"input: the type of an item must be {kinds}.", param="input")


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    if not all(as_dict(part).get("type") in _TEXT_PARTS and isinstance(part.get("text"), str) for part in parts):
        raise Refusal(400, "input: the model reads text alone. Give a string, or input_text parts.", param="input")
    return "".join(part["text"] for part in parts)


class ResponsesAnswer(ChatAnswer):
    prefix = "resp"

    def __init__(self, model: LanguageModel, body: bytes, parse_special: bool) -> None:
        self._asked = ResponsesRequest.model_validate_json(body)
        self._output, self._open = list[Json](), False
        self._status, self._numbers = "in_progress", itertools.count()
        super().__init__(model, body, parse_special)

    def whole(self, streamed: Iterable[Json]) -> Json:
        for choice in streamed:
            self.events(choice)
        return self._response()

    def events(self, choice: Json) -> list[str]:
        return [*self._events(choice["delta"], choice["finish_reason"])]

    def last_events(self, refusal: Refusal | None) -> list[str]:
        self._status = "failed" if refusal else self._status
        error = refusal and {"code": "server_error", "message": str(refusal)}
        return [self._event(self._status, response=self._response() | {"error": error})]

    def _parse(self, body: bytes) -> ChatRequest:
        return self._asked.as_chat()

    def _events(self, delta: Json, finish: str | None) -> Iterator[str]:
        if "role" in delta:
            yield from (self._event(name, response=self._response()) for name in ("created", "in_progress"))
        if text := delta.get("reasoning_content"):
            yield from self._write({"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, text)
        if text := delta.get("content"):
            part = {"type": "output_text", "annotations": [], "logprobs": []}
            yield from self._write({"type": "message", "role": "assistant"}, part, text)
        for call in delta.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            yield from self._begin({"type": "function_call", "call_id": call["id"], "name": name, "arguments": ""})
            self._output[-1]["arguments"] = arguments
            yield self._event("function_call_arguments.delta", **self._place, delta=arguments)
            yield self._event("function_call_arguments.done", **self._place, name=name, arguments=arguments)
            yield from self._end("completed")
        if finish:
            self._status = "incomplete" if finish == "length" else "completed"
            yield from self._end(self._status)

    def _write(self, item: Json, part: Json, text: str) -> Iterator[str]:
        if not self._open or self._output[-1]["type"] != item["type"]:
            yield from self._begin(item | {"content": []})
            self._output[-1]["content"].append(part | {"text": ""})
            yield self._event("content_part.added", **self._place, content_index=0, part=part | {"text": ""})
        self._output[-1]["content"][0]["text"] += text
        yield self._event(f"{part['type']}.delta", **self._place, content_index=0, delta=text, logprobs=[])

    def _begin(self, item: Json) -> Iterator[str]:
        yield from self._end("completed")
        prefix = {"reasoning": "rs", "message": "msg", "function_call": "fc"}[item["type"]]
        self._output.append(item | {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress"})
        self._open = True
        yield self._event("output_item.added", **self._place, item=self._output[-1])

    def _end(self, status: str) -> Iterator[str]:
        if self._open:
            self._open, item = False, self._output[-1]
            item["status"] = status
            for part in item.get("content", ()):
                yield self._event(
                    f"{part['type']}.done", **self._place, content_index=0, text=part["text"], logprobs=[]
                )
                yield self._event("content_part.done", **self._place, content_index=0, part=part)
            yield self._event("output_item.done", **self._place, item=item)

    @property
    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _event(self, name: str, /, **fields: Any) -> str:
        content = {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields
        return f"event: response.{name}\ndata: {json.dumps(content)}\n\n"

    def _response(self) -> Json:
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        return self._asked.model_dump(include={"instructions", "max_output_tokens", "tools", "tool_choice", "text"}) | {
            "id": self._head["id"],
            "object": "response",
            "created_at": self._head["created"],
            "model": self._head["model"],
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "parallel_tool_calls": self.request.parallel_tool_calls,
            "store": False,
            "usage": None if self._status == "in_progress" else usage,
        }
