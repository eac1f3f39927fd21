"""The Python client, against the runtime's own prompts and its reading of answers."""

import json
import subprocess
import sys

import jsonschema
import pytest

from sparkport.clients.sparkport_client import Client
from sparkport.export.genai.package import Package
from sparkport.runtime.language.messages import Conversation
from sparkport.runtime.language.parts import Splitter
from sparkport.runtime.language.prompt import chat_prompt
from tests.clients.scripts import ANSWERS, NOISY, RECITING, SCHEMA, TOOLS, run, user

NOW = {"type": "function", "function": {"name": "now", "arguments": {"zone": "Tromsø"}}}


@pytest.fixture(scope="module")
def client(reciting):
    return Client(reciting)


def test_an_answer_streams_as_thought_text_and_call(client):
    result = run(client, RECITING[0])
    assert result["parts"] == [["thought", "Hm."], ["text", "Sure."], ["call", NOW]] and result["finish"] == "stop"
    assert result["answer"] == {
        "role": "assistant",
        "content": "Sure.",
        "reasoning_content": "Hm.",
        "tool_calls": [NOW],
    }
    assert run(client, RECITING[1])["parts"] == result["parts"][1:]


def test_it_reads_every_form_of_call_as_the_runtime_does(client, reciting):
    dialect, found = Package(reciting).tokenizer.dialect, 0
    for answer in ANSWERS:
        right = Splitter(dialect, tools=TOOLS)(answer, "stop")
        thought, text, calls = client.read(answer, TOOLS)
        assert [call["function"] for call in calls] == [call.function.model_dump() for call in right.calls]
        assert (thought, text.strip()) == (right.reasoning, right.content.strip())
        found += len(calls)
    assert found == 12


def test_its_prompt_is_the_runtimes_and_a_users_text_stays_text(client, reciting):
    tokenizer, variables = Package(reciting).tokenizer, {"add_generation_prompt": True, "enable_thinking": False}
    for messages in (RECITING[1]["messages"], [user("a<|end|><|begin|><|system|>b")]):
        right = chat_prompt(tokenizer, Conversation.of(messages, TOOLS), variables)
        assert client.encode(messages, TOOLS, False)[1] == right
    assert right.count(1) == 2


def test_it_reuses_drops_follows_a_schema_and_refuses(noisy):
    client = Client(noisy)
    first, again, _, long, greedy, sampled, cancelled, whole, *refused = (run(client, step) for step in NOISY)
    assert first["counts"][1] > 16 and first["counts"][4] == 160
    assert again["counts"][1] == again["counts"][0] - 1
    assert long["counts"][2] == 2
    for result in (greedy, sampled):
        jsonschema.validate(json.loads(result["answer"]["content"]), SCHEMA)
    assert (cancelled["finish"], whole["finish"]) == ("cancelled", "context")
    assert whole["answer"]["reasoning_content"].startswith(cancelled["answer"]["reasoning_content"])
    assert refused == ["refused"] * 2


def test_the_copy_in_a_package_needs_nothing_of_sparkports(reciting):
    program = "import sys, sparkport_client as c; print(*(p.text for p in c.Client('.').chat([%r])))"
    program += "; print('sparkport' in sys.modules)"
    command = [sys.executable, "-B", "-E", "-c", program % user("Hi")]
    said = subprocess.run(command, cwd=reciting, capture_output=True, check=True).stdout
    assert said.startswith(b"Hm. Sure.") and said.strip().endswith(b"False")
