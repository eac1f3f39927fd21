"""What every client is asked to do, as JSON, and the Python client's way of doing it."""

import json

ZONE = {"zone": {"type": "string"}, "days": {"type": "integer"}, "rain": {"type": "boolean"}, "at": {"type": "array"}}
TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": ZONE}}}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Tromsø"]}, "wet": {"type": "boolean"}},
    "required": ["city", "wet"],
    "additionalProperties": False,
}
SYSTEM = {"role": "system", "content": "Be very brief."}
_NOW = '{"name": "now", "arguments": {"zone": "a}\\"b", "at": [1, {"x": null}]}}'
ANSWERS = [
    "Just [some] text, with a < and a {.",
    "  <think>\nStill thinking",
    f"<think> Hm. </think>\n\nWait.\n<tool_call>\n{_NOW}\n</tool_call>\n<tool_call>{_NOW}",
    f"<tool_call>{_NOW}</tool_call> Done.",
    _NOW.replace("arguments", "parameters"),
    f"It is {_NOW}",
    f"[TOOL_CALLS] [{_NOW}, {_NOW}]",
    f"<|tool_call|>[{_NOW}]<|/tool_call|>",
    '[TOOL_CALLS]now[CALL_ID]a1[ARGS]{"days": 2}[TOOL_CALLS]now[ARGS]{}',
    '<|tool_call>call:now{zone:<|"|>a, b: "c"}<|"|>,days:2,at:[{x:true}]}<tool_call|>',
    "<tool_call>now<arg_key>zone</arg_key><arg_value>7</arg_value>\n<arg_key>days</arg_key><arg_value>7</arg_value>",
    "<tool_call>\n<function=now>\n<parameter=rain>\nTrue\n</parameter>\n<parameter=days>\na few\n</parameter>"
    "\n</function>",
    '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
    '<tool_call>{"name": "now", "arguments": {"zone": ',
]


def user(text):
    return {"role": "user", "content": text}


NOISY = [
    {"messages": [SYSTEM, user("the rest of it")], "max_tokens": 50},
    {"messages": [SYSTEM, user("the rest of it")], "max_tokens": 9, "sampling": {"temperature": 0.8, "seed": 5}},
    {"messages": [SYSTEM, user("the rest <|end|> of Zoë")], "max_tokens": 6, "thinking": False},
    {"messages": [user("one " * 20), {"role": "assistant", "content": "two " * 20}, user("three")], "max_tokens": 5},
    {"messages": [user("where")], "schema": SCHEMA, "max_tokens": 60},
    {"messages": [user("where")], "schema": SCHEMA, "sampling": {"temperature": 2, "seed": 3}},
    {"messages": [user("on and on")], "cancel_after": 2},
    {"messages": [user("on and on")]},
    {"messages": [user("x" * 200)]},
    {"messages": [user("x")], "sampling": {"heat": 1}},
]
CALLED = {"id": "1", "type": "function", "function": {"name": "now", "arguments": '{"zone": "UTC"}'}}
RESULT = [{"role": "assistant", "content": None, "tool_calls": [CALLED]}, {"role": "tool", "content": "Noon"}]
RECITING = [
    {"messages": [user("When?")], "tools": TOOLS},
    {"messages": [user("When?"), *RESULT], "tools": TOOLS, "thinking": False},
    *({"read": answer, "tools": TOOLS} for answer in ANSWERS),
]


def run(client, step):
    if "read" in step:
        return without_ids(client.read(step["read"], step["tools"]))
    options = {key: step[key] for key in ("tools", "schema", "thinking", "max_tokens") if key in step}
    parts = []
    try:
        for part in client.chat(step["messages"], **options, **step.get("sampling", {})):
            parts.append([part.kind, part.call or part.text])
            if len(parts) == step.get("cancel_after"):
                client.cancel()
    except ValueError:
        return "refused"
    counts = [client.prompt_tokens, client.reused_tokens, client.dropped_messages, client.passes, client.context]
    return without_ids({"parts": parts, "answer": client.answer, "finish": client.finish, "counts": counts})


def without_ids(result):
    return json.loads(json.dumps(result), object_hook=lambda fields: {k: v for k, v in fields.items() if k != "id"})
