import itertools
import random

import pytest

from sparkport.runtime.language.parts import Splitter

PROPERTIES = {"zip": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
ARGUMENTS = '{"zip": "1234", "days": 2}'
JSON = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CALL = ("weather", {"zip": "1234", "days": 2})
SPARK = "<tool_call>weather<arg_key>zip</arg_key><arg_value>1234</arg_value>"
SPARK += "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"
QWEN = "<tool_call>\n<function=weather>\n<parameter=zip>\n1234\n</parameter>\n"
QWEN += "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content", "calls"),
    [
        (False, " a < b <thin", None, " a < b <thin", []),
        (False, "<thi", None, "<thi", []),
        (False, "\n<think>Hm.</think>\n\nYes <think>", "Hm.", "Yes <think>", []),
        (True, "Hm <tool_call></think>Yes", "Hm <tool_call>", "Yes", []),
        (True, "Hm </thi", "Hm </thi", "", []),
        (True, f"Hm</think>\n{SPARK}{SPARK}", "Hm", None, [CALL, CALL]),
        (False, f"Wait.<tool_call>\n{JSON}\n</tool_call>\n", None, "Wait.", [CALL]),
        (False, QWEN, None, None, [CALL]),
        (False, f'{{"name": "weather", "parameters": {ARGUMENTS}}}', None, None, [CALL]),
        (False, f" [{JSON}, {JSON}]", None, None, [CALL, CALL]),
        *(
            (False, text, None, text, [])
            for text in ('{"name": "weather"}', "[1] is", SPARK[:40], SPARK.replace("weather", "news"), SPARK + "so")
        ),
    ],
)
def test_a_turn_has_the_same_parts_however_it_is_cut(thinking, text, reasoning, content, calls):
    rng = random.Random(0)
    for cuts in (0, 2, 5, len(text)):
        edges = [0, *sorted(rng.sample(range(len(text)), min(cuts, len(text)))), len(text)]
        split = Splitter(thinking, TOOLS)
        for start, stop in itertools.pairwise(edges):
            split(text[start:stop], last=stop == len(text))
        message = split.message
        assert (message.reasoning_content, message.content) == (reasoning, content)
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls or ()] == calls
