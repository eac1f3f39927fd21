"""genai renders the package's chat template as transformers renders the model's."""

from collections.abc import Iterator
from typing import Any

from sparkport.runtime.errors import BackendError
from sparkport.runtime.generate.options import Options
from sparkport.runtime.language.messages import Conversation
from sparkport.runtime.language.prompt import chat_prompt
from sparkport.runtime.language.template import TemplateRefused
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.validate.gate.checks.genai_tokenizer import parting
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.subjects import PackageSubject


def _turn(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


_ARGUMENTS = {"city": 'Zoë\'s "Köln"', "days": 2, "units": {"metric": True, "step": 0.5, "only": ["rain"], "at": None}}
_PARAMETERS = {
    "city": {"type": "string", "description": "Its name, such as Köln."},
    "days": {"type": "integer", "description": "How many.", "default": 0},
    "Detail": {"type": "string", "description": "What to tell.", "enum": ["rain", "wind"]},
    "hours": {"type": "array", "description": "Which.", "items": {"type": "number"}},
    "units": {"type": "object", "description": "How.", "properties": {"metric": {"type": "boolean"}}, "required": []},
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
    for name, description, parameters in (
        ("weather", "Tell the weather.", {"type": "object", "properties": _PARAMETERS, "required": ["city"]}),
        ("now", "Tell the time.", {"type": "object", "properties": {}}),
    )
]
_CALLS = [
    {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": _ARGUMENTS}},
    {"id": "call00002", "type": "function", "function": {"name": "now", "arguments": {}}},
]
_RESULTS = [
    _turn("tool", '{"rain": true}', tool_call_id="call00001", name="weather"),
    _turn("tool", "Noon", tool_call_id="call00002", name="now"),
]
_SYSTEM, _ASKED = _turn("system", "Be brief. /think\n"), _turn("user", "\u3000 Is it raining?\r\n你好 🙂 \n")
_AGAIN, _ANSWER = _turn("user", "And tomorrow?"), _turn("assistant", 'It\'s "wet".')
CHATS: dict[str, dict[str, Any]] = {
    "a question": {"messages": [_ASKED]},
    "a system message": {"messages": [_SYSTEM, _ASKED, _ANSWER, _AGAIN]},
    "thinking on": {"messages": [_ASKED], "thinking": True},
    "thinking off": {"messages": [_ASKED, _ANSWER, _AGAIN], "thinking": False},
    "earlier thinking": {"messages": [_ASKED, _ANSWER | {"reasoning_content": "\nClouds.\n"}, _AGAIN]},
    "earlier thinking in the text": {
        "messages": [_ASKED, _turn("assistant", "<think>\nHm.\n</think>\n\nYes."), _AGAIN]
    },
    "tools": {"messages": [_ASKED], "tools": _TOOLS},
    "tools and a system message": {"messages": [_SYSTEM, _ASKED], "tools": _TOOLS, "thinking": False},
    "a tool's result": {
        "messages": [_ASKED, _turn("assistant", "", tool_calls=_CALLS[:1], reasoning_content="Ask."), _RESULTS[0]],
        "tools": _TOOLS,
    },
    "two calls in an earlier turn": {
        "messages": [_ASKED, _turn("assistant", "Wait.", tool_calls=_CALLS), *_RESULTS, _ANSWER, _AGAIN],
        "tools": _TOOLS,
    },
}


def check(subject: PackageSubject) -> Findings:
    if (tokenizer := subject.tokenizer) is None or tokenizer.template() is None:
        return
    problems, tried = list[str](), 0
    for name, chat in CHATS.items():
        try:
            problems += [f"For a chat with {name}, {problem}." for problem in _problems(subject, tokenizer, chat)]
        except TemplateRefused:  # the model's own template does not take this chat
            continue
        except BackendError as error:
            problems.append(f"For a chat with {name}: {str(error).splitlines()[0]}")
        tried += 1
    yield Check.of("template", problems, f"genai writes the same prompt as transformers for {tried} test chats.")


def _problems(subject: PackageSubject, tokenizer: Tokenizer, chat: dict[str, Any]) -> Iterator[str]:
    """Yield how genai's prompt differs, and then the client's. Only the client can switch thinking."""
    messages, tools, thinking = chat["messages"], chat.get("tools", []), chat.get("thinking", True)
    conversation = Conversation.of(messages, tools)
    right = tokenizer.render(conversation, {"add_generation_prompt": True})
    if (text := subject.genai.call("apply the chat template", "render", messages, tools)) != right:
        yield f"genai gives {parting(text, right)}"
    elif subject.record.client_contexts:
        wanted = chat_prompt(tokenizer, conversation, {"add_generation_prompt": True, "enable_thinking": thinking})
        if (tokens := subject.client.encode_chat(messages, Options(tools=tools, thinking=thinking))) != wanted:
            yield f"the client gives the tokens {parting(str(tokens), str(wanted))}"
