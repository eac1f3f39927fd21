"""The official client against the server."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest

from tests.talking import CALL, PARAMETERS, TOOLS, dictate

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

HI = [{"role": "user", "content": "hi"}]
NO_THOUGHT = {"reasoning_effort": "none"}


def chat(server, stream=False, messages=HI, **request):
    if not stream:
        return server.client.chat.completions.create(model="any", messages=messages, **request)
    usage = {"stream_options": {"include_usage": True}}
    with server.client.chat.completions.stream(model="any", messages=messages, **usage, **request) as events:
        return events.until_done().current_completion_snapshot


def test_the_one_model_is_listed(server):
    [model] = server.client.models.list()
    assert server.client.models.retrieve(model.id) == model and model.max_model_len == 160
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_is_what_generate_gives(server, stream):
    model = server.model
    expected = "".join(model.generate(HI, 12, temperature=0, thinking=False, generation_config=True))
    answer = chat(server, stream, max_completion_tokens=12, temperature=0, **NO_THOUGHT)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (model.last.prompt_tokens, 12)


def test_a_request_can_switch_speculation_on_where_it_is_slower(server):
    def answer(**extra):
        [choice] = chat(server, max_tokens=12, temperature=0, extra_body=extra, **NO_THOUGHT).choices
        with ThreadPoolExecutor() as elsewhere:  # in this thread, `last` may be an earlier test's
            return choice.message.content, elsewhere.submit(lambda: server.model.last.draft_passes).result()

    guessed, drafts = answer(speculate=True)
    assert drafts and answer() == (guessed, 0)


def test_it_samples_by_default_and_a_seed_repeats(server):
    def texts(**request):
        return [choice.message.content for choice in chat(server, max_tokens=12, **NO_THOUGHT, **request).choices]

    first, second = texts(seed=5, n=2)
    assert first != second and texts(seed=5) == [first]


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_content_and_a_stop_string(server, monkeypatch, stream):
    dictate(monkeypatch, server.model, "Hm, 你好.</think>\n\nYes. No.")
    [choice] = chat(server, stream, stop=[" No"]).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm, 你好.", "Yes.")
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_go_out_and_come_back_into_the_cache(server, monkeypatch, stream):
    dictate(monkeypatch, server.model, f"</think>{CALL}\n{CALL}")
    first = chat(server, stream, tools=TOOLS)
    message = first.choices[0].message
    assert first.choices[0].finish_reason == "tool_calls" and not message.content
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [("now", "{}")] * 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Noon"} for call in message.tool_calls]
    second = chat(server, stream, [*HI, message, *results], tools=TOOLS, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1
    assert len(chat(server, stream, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert CALL in chat(server, stream, tools=TOOLS, tool_choice="none").choices[0].message.content


def test_a_forced_call_fits_its_tool(server):
    named = {"type": "function", "function": {"name": "weather"}}
    for choice in chat(server, tools=TOOLS, tool_choice=named, n=3, seed=0).choices:
        [call] = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
    choices = chat(server, tools=TOOLS, tool_choice="required", n=12, seed=0, temperature=5).choices
    assert {choice.message.tool_calls[0].function.name for choice in choices} == {"weather", "now"}


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=8)
    kind: Literal["cat", "dog"]
    ages: list[pydantic.conint(ge=0, le=30)] = pydantic.Field(max_length=3)
    tame: bool | None


def test_of_50_sampled_answers_under_a_schema_all_that_finish_are_valid(server):
    form = {"type": "json_schema", "json_schema": {"name": "pet", "schema": Pet.model_json_schema()}}
    choices = chat(server, response_format=form, n=50, seed=0, temperature=1.5).choices
    finished = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert len(finished) == 50 and len(set(finished)) > 25
    for text in finished:
        jsonschema.validate(json.loads(text), Pet.model_json_schema())
    parsed = server.client.chat.completions.parse(model="any", messages=HI, response_format=Pet, seed=0)
    assert isinstance(parsed.choices[0].message.parsed, Pet)


@pytest.fixture(scope="module")
def log_softmax(talking):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(talking[0], dtype=torch.float32)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(1).detach().numpy()


def test_echoed_logprobs_are_transformers(server, log_softmax):
    prompts = [[0, *range(40, 80)], [7]]
    answer = server.client.completions.create(model="any", prompt=prompts, echo=True, max_tokens=1, logprobs=2)
    assert answer.usage.prompt_tokens == 42
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        expected, got = log_softmax(prompt), choice.logprobs
        assert got.token_logprobs[0] is None and len(got.tokens) == len(prompt) + 1
        assert got.token_logprobs[1:-1] == pytest.approx(expected[range(len(prompt) - 1), prompt[1:]], abs=1e-4)
        assert [max(top.values()) for top in got.top_logprobs[1:]] == pytest.approx(expected.max(1), abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_logprobs_are_transformers_and_spell_its_bytes(server, log_softmax, monkeypatch, stream):
    dictate(monkeypatch, server.model, "the 你")
    prompt, answer = server.model.bundle.tokenizer.encode_chat(HI), server.model.tokenize("the 你")
    expected = log_softmax(prompt + answer)[len(prompt) - 1 : -1]
    got = chat(server, stream, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert bytes(byte for entry in got for byte in entry.bytes).decode() == "the 你"
    assert [entry.logprob for entry in got] == pytest.approx(expected[range(len(answer)), answer], abs=1e-4)
    assert np.allclose([[top.logprob for top in e.top_logprobs] for e in got], -np.sort(-expected)[:, :3], atol=1e-4)


def test_a_completion_streams_echoes_and_places_its_tokens(server, monkeypatch):
    dictate(monkeypatch, server.model, " <think>end")
    create = server.client.completions.create
    chunks = list(create(model="any", prompt="the", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " <think>end"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    [whole] = create(model="any", prompt="the", echo=True, logprobs=0).choices
    *places, (_, last) = zip(whole.logprobs.text_offset, whole.logprobs.tokens, strict=True)
    assert whole.text == "the <think>end" and all(whole.text.startswith(token, at) for at, token in places)
    assert last == "<|end|>"
    assert create(model="any", prompt="the", echo=True, max_tokens=0).choices[0].text == "the"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"messages": [{"role": "user", "text": "hi"}]}, 'write "content"'),
        ({"messages": [{"role": "user", "content": "z" * 200}]}, "context is 160"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"logit_bias": {"300": 1}}, "outside 0..299"),
        ({"extra_body": {"max_token": 3}}, "max_token: this server does not take it"),
        ({"extra_body": {"documents": [{"text": "a"}]}}, "takes no documents"),
        ({"extra_body": {"response_format": {"type": "json_schema"}}}, "json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "enforced",
        ),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "news"}}}, "news"),
    ],
)
def test_a_bad_request_gets_status_400_and_its_cause(server, stream, request_, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        chat(server, stream, **request_)
    assert refusal.value.type == "invalid_request_error"
    assert (refusal.value.code == "context_length_exceeded") == ("context" in words)


def test_what_cannot_change_the_answer_is_passed_over(server):
    plain = chat(server, max_tokens=6, temperature=0).choices[0].message
    for request in ({"top_p": 0}, {"temperature": 0, "stop": "", "verbosity": "low", "prompt_cache_retention": "24h"}):
        assert chat(server, max_tokens=6, **request).choices[0].message == plain
    endless = {"max_tokens": -1, "stop": [""], "logit_bias": {"1": -100}}
    assert chat(server, max_tokens=1, temperature=1e39).usage.completion_tokens == 1
    assert chat(server, **endless).usage.total_tokens == 160
    assert server.client.completions.create(model="any", prompt="a", extra_body=endless).usage.total_tokens == 160


def test_allowed_tools_narrow_the_choice(server):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    choices = chat(server, tools=TOOLS, tool_choice=allowed, n=12, seed=0, temperature=5).choices
    assert {choice.message.tool_calls[0].function.name for choice in choices} == {"now"}


def test_template_variables_and_a_begun_answer_reach_the_prompt(server, monkeypatch):
    dictate(monkeypatch, server.model, " so.")
    plain, other = (chat(server, extra_body={"chat_template_kwargs": given}) for given in ({}, {"bos_token": ""}))
    assert plain.usage.prompt_tokens == other.usage.prompt_tokens + 3
    begun = [*HI, {"role": "assistant", "content": "It is"}]
    answer = chat(server, messages=begun, extra_body={"continue_final_message": True, "add_generation_prompt": False})
    assert answer.usage.prompt_tokens == plain.usage.prompt_tokens - 1 + len(server.model.tokenize("It is"))
    assert answer.choices[0].message.content == " so."


def test_special_tokens_stay_text_unless_the_server_is_told_to_parse_them(server, serving):
    def prompt_tokens(server, text):
        return chat(server, messages=[{"role": "user", "content": text}], max_tokens=1).usage.prompt_tokens

    with serving(parse_special=True) as parsing:
        assert prompt_tokens(server, "a") == prompt_tokens(parsing, "<|end|>") < prompt_tokens(server, "<|end|>")
