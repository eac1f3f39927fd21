import itertools
import random

import pytest

from sparkport.runtime.language.markup import markup_of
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
        (False, f"[1] says so.{SPARK}\nAnd{QWEN} too. ", None, "[1] says so.\nAnd too.", [CALL, CALL]),
        (False, f"{JSON} and {JSON} {{a}}", None, "and  {a}", [CALL, CALL]),
        (False, f"Such as {JSON}", None, f"Such as {JSON}", []),
        (False, f"<tool_call>{{no}}</tool_call>{SPARK}", None, "<tool_call>{no}</tool_call>", [CALL]),
        (False, f"<tool_call>{JSON}", None, None, [CALL]),
        (False, SPARK.replace("1234", "</tool_call>"), None, None, [("weather", {"zip": "</tool_call>", "days": 2})]),
        (False, "<think>Q: a sum.</think>Four.\nQ: next", "Q: a sum.", "Four.\n", []),
        (False, f"{SPARK.replace('1234', 'Q:')}Q:{SPARK}", None, None, [("weather", {"zip": "Q:", "days": 2})]),
        *(
            (False, text, None, text, [])
            for text in (
                '{"name": "weather"}',
                "[1] is",
                SPARK[:40],
                SPARK.replace("weather", "news"),
                JSON.replace("2}", "NaN}"),
            )
        ),
    ],
)
def test_a_turn_has_the_same_parts_however_it_is_cut(thinking, text, reasoning, content, calls):
    rng = random.Random(0)
    for cuts in (0, 2, 5, len(text)):
        edges = [0, *sorted(rng.sample(range(len(text)), min(cuts, len(text)))), len(text)]
        split = Splitter(markup_of(lambda sign: False, None), thinking or None, TOOLS, ["Q:"])
        for start, stop in itertools.pairwise(edges):
            split(text[start:stop], "stop" if stop == len(text) else None)
        message = split.message
        assert (message.reasoning_content, message.content) == (reasoning, content)
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls or ()] == calls


def test_a_bracket_does_not_hold_the_answer_back_and_a_call_cut_short_is_no_call():
    markup = markup_of(lambda sign: False, None)
    assert Splitter(markup, None, TOOLS)("[1] is").content == "[1] is"
    cut = SPARK.partition("<arg_key>days")[0]
    assert Splitter(markup, None, TOOLS)(cut, "max_tokens").content == cut
