"""The Agents SDK, LangChain and LiteLLM against the server. They talk to it alone, with their tracing off."""

import asyncio
import json

import pytest

from tests.talking import dictate

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("stream", [False, True])]

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}</tool_call>'


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def forecaster(server, monkeypatch):
    """Has the model call the tool, and then repeat what the prompt shows of its result."""
    reply = type(server.model).reply

    def scripted(model, messages, options):
        prompt = model.decode(model.encode_chat(messages, options))
        answered = messages[-1].role == "tool" and messages[-1].content in prompt
        dictate(monkeypatch, model, f"Hm.</think>{messages[-1].content if answered else CALL}")
        return reply(model, messages, options)

    monkeypatch.setattr(type(server.model), "reply", scripted)


def weather(city: str, days: int) -> str:
    """Give the forecast."""
    return f"{city} {days + 1}"


def test_a_round_trip_through_the_openai_client(server, forecaster, stream):
    def ask():
        request = {
            "model": "any",
            "messages": messages,
            "tools": [{"type": "function", "function": {"name": "weather"}}],
        }
        if not stream:
            return server.client.chat.completions.create(**request).choices[0].message
        with server.client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0].message

    messages = [{"role": "user", "content": "hi"}]
    [call] = (message := ask()).tool_calls
    result = weather(**json.loads(call.function.arguments))
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert ask().content == "Oslo 3"


@pytest.mark.parametrize("kind", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_a_round_trip_through_the_agents_sdk(server, forecaster, stream, kind):
    agents = pytest.importorskip("agents")
    import openai

    async def run():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
            agent = agents.Agent("a", tools=[agents.function_tool(weather)], model=getattr(agents, kind)("any", client))
            config = agents.RunConfig(tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, "hi", run_config=config)
            result = agents.Runner.run_streamed(agent, "hi", run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == "Oslo 3"


@pytest.mark.parametrize("responses", [False, True])
def test_a_round_trip_through_langchain(server, forecaster, stream, responses):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.tools import tool

    def ask(messages):
        first, *rest = model.stream(messages) if stream else [model.invoke(messages)]
        return sum(rest, first)

    model = chat(model="any", base_url=server.url, api_key="none", use_responses_api=responses).bind_tools([weather])
    [call] = (message := ask("hi")).tool_calls
    assert ask([("user", "hi"), message, tool(weather).invoke(call)]).text == "Oslo 3"
    with pytest.raises(ContextOverflowError):
        ask("z" * 200)


def test_litellm_knows_a_full_context(server, stream):
    litellm = pytest.importorskip("litellm")
    request = {"model": "openai/any", "api_base": server.url, "api_key": "none", "stream": stream}
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "user", "content": "z" * 200}], **request)
