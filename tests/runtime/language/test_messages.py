import re

import pytest

from sparkport import SparkportError
from sparkport.runtime.language.messages import Conversation

HI = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("messages", "fix"),
    [
        (["question"], 'messages.0: a message is an object such as {"role"'),
        ("question", "valid list"),
        (HI, "valid list"),
        ([], "at least 1"),
        ([HI, {"role": "user", "text": "Hi"}], 'messages.1: write "content" for "text"'),
        ([{"from": "human", "value": "Hi"}], 'ShareGPT\'s form; write "role" for "from"'),
        ([{"role": "Assistant", "content": "Hi"}], "write 'assistant'"),
        ([{"role": "human", "content": "Hi"}], "write 'user'"),
        ([{"role": "narrator", "content": "Hi"}], "one of system"),
        ([{"content": "Hi"}], "role"),
        ([{"role": "user", "content": None}], "only the assistant's"),
        ([{"role": "user", "content": 5}], "valid string"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}], "text alone"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}], "JSON object"),
        ([{"role": "assistant", "content": None, "function_call": {"name": "f"}}], 'write "tool_calls"'),
    ],
)
def test_a_form_that_would_be_misread_is_refused_with_the_fix(messages, fix):
    with pytest.raises(SparkportError, match=re.escape(fix)):
        Conversation.of(messages)


def test_a_tool_must_be_in_openais_form():
    with pytest.raises(SparkportError, match=re.escape('tools.0: a tool is {"type": "function"')):
        Conversation.of([HI], tools=[{"name": "weather"}])


def test_content_in_parts_is_its_text():
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert Conversation.of([{"role": "user", "content": parts}]) == Conversation.of([HI])
