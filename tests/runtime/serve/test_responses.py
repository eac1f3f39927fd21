"""The Responses API, as the official client reads it."""

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.talking import CALL, TOOLS, dictate

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(server, stream, **request):
    if not stream:
        return Response.model_validate(server.client.responses.create(model="any", **request).to_dict())
    events = [EVENT.validate_python(e.to_dict()) for e in server.client.responses.create(stream=True, **request)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_goes_out_and_its_result_comes_back_as_in_a_chat(server, monkeypatch, stream):
    dictate(monkeypatch, server.model, f"Hm.</think>Wait.{CALL}")
    first = respond(server, stream, input="hi", instructions="Be kind.", tools=FUNCTIONS)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text, call.name, call.arguments) == ("Hm.", "Wait.", "now", "{}")
    assert first.status == "completed" and 0 < first.usage.output_tokens_details.reasoning_tokens < 5

    asked, reply = [], type(server.model).reply
    monkeypatch.setattr(type(server.model), "reply", lambda *given: asked.append(given[1]) or reply(*given))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noon"}
    items = [{"role": "user", "content": [{"type": "input_text", "text": "hi"}]}, *first.output, result]
    second = respond(server, stream, input=items, tools=FUNCTIONS, max_output_tokens=2)
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    [(user, assistant, tool)] = asked
    assert (user.content, assistant.reasoning_content, assistant.content) == ("hi", "Hm.", "Wait.")
    assert (tool.tool_call_id, tool.content) == (assistant.tool_calls[0].id, "Noon")


def test_a_schema_and_a_forced_call_are_enforced(server):
    class Answer(pydantic.BaseModel):
        sure: bool

    assert isinstance(server.client.responses.parse(input="hi", text_format=Answer).output_parsed, Answer)
    with server.client.responses.stream(model="any", input="hi", text_format=Answer) as events:
        assert isinstance(events.get_final_response().output_parsed, Answer)
    allowed = {"type": "allowed_tools", "mode": "required", "tools": FUNCTIONS[1:]}
    for choice in ({"type": "function", "name": "now"}, allowed):
        assert [
            call.name for call in respond(server, False, input="hi", tools=FUNCTIONS, tool_choice=choice).output
        ] == ["now"]


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "text alone"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "type of an item"),
        ({"input": "z" * 200}, "prompt is too long"),
    ],
)
def test_what_needs_more_than_a_model_is_refused(server, request_, words):
    with pytest.raises(openai.BadRequestError, match=words):
        respond(server, True, **{"input": "hi"} | request_)
