import io
import json
import sys

import jsonschema
import pytest

import sparkport
from sparkport import api
from tests.talking import CALL, PARAMETERS, TOOLS, dictate, talking_bundle


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return talking_bundle(tmp_path_factory.mktemp("talking"))


@pytest.fixture
def model(folders):
    with sparkport.load(folders[1]) as loaded:
        yield loaded


def test_the_models_own_repetition_penalty_gives_transformers_tokens(cli, folders, model):
    import torch
    import transformers

    ids = model.tokenize("the end")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folders[0], dtype=torch.float32)
    expected = theirs.generate(torch.tensor([ids]), max_new_tokens=40)[0, len(ids) :].tolist()
    run = ("generate", folders[1], "--raw", "--prompt", "the end", "--max-tokens", 40, "--json")
    assert cli(*run, "--generation-config").json["tokens"] == expected != cli(*run).json["tokens"]
    assert cli(*run, "--repetition-penalty", 1.5).json["tokens"] == expected


@pytest.mark.parametrize(
    ("stop", "text"), [("o th", "one tw"), (["three", "tw"], "one "), ("three!", "one two three"), ("one", "")]
)
def test_an_answer_ends_before_its_first_stop_string(model, monkeypatch, stop, text):
    dictate(monkeypatch, model, "one two three")
    assert "".join(model.generate("hi", stop=stop, thinking=False)) == text == model.last.message.content
    assert model.last.finish == "stop"


def test_an_answer_cut_inside_a_character_is_what_decoding_gives(model, monkeypatch):
    dictate(monkeypatch, model, "a你")
    assert "".join(model.generate("hi", 3)) == model.decode(model.last.tokens) == "a\ufffd"


def test_the_command_takes_a_schema_and_tools_from_files(cli, folders, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(PARAMETERS), "utf-16")
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS), "utf-8-sig")
    run = ("generate", folders[1], "--prompt", "hi", "--json")
    jsonschema.validate(json.loads(cli(*run, "--json-schema", schema).json["text"]), PARAMETERS)
    [call] = cli(*run, "--tools", tools, "--tool-choice", "weather").json["message"]["tool_calls"]
    jsonschema.validate(call["function"]["arguments"], PARAMETERS)
    jsonschema.validate(json.loads(cli(*run, "--json-schema", schema, "--stop", ":").json["text"]), PARAMETERS)
    assert cli(*run, "--tools", schema).refused("tools", "list")
    assert cli(*run, "--tools", tools, "--raw").refused("raw")
    schema.write_text('{"type": "array", "uniqueItems": true}')
    assert cli(*run, "--json-schema", schema).refused("cannot be enforced", "uniqueItems")


def test_the_command_passes_template_variables_and_parses_special_tokens_on_request(cli, folders):
    run = ("generate", folders[1], "--prompt", "<|end|>", "--max-tokens", 1, "--json")
    flags = [], ["--parse-special"], ["--parse-special", "--chat-template-kwargs", '{"bos_token": ""}']
    text, parsed, without_bos = (cli(*run, *more).json["prompt_tokens"] for more in flags)
    assert text > parsed == without_bos + 3
    assert cli(*run, "--chat-template-kwargs", "thinking=true").refused("not JSON")
    assert cli(*run, "--chat-template-kwargs", '{"messages": []}').refused("cannot set messages")


def test_tools_that_the_template_has_no_place_for_get_a_word(fp32_bundle, folders, capsys):
    api.generate(folders[1], prompt="hi", max_tokens=1, tools=TOOLS)
    assert not capsys.readouterr().err
    api.generate(fp32_bundle, prompt=[{"role": "user", "content": "hi"}], max_tokens=1, tools=TOOLS)
    assert "takes no tools" in capsys.readouterr().err


def test_a_chat_drops_its_oldest_turns_and_says_so(model, monkeypatch, capsys):
    dictate(monkeypatch, model, "Hm.</think>Yes.")
    chat, questions = model.chat("Be kind."), [f"{number} " * 10 for number in range(6)]
    for question in questions:
        assert "".join(chat.say(question)) == "Hm.</think>Yes."
    assert 0 < chat.dropped < 5 and "Dropped the oldest turn to fit the context of 160" in capsys.readouterr().err
    kept = [message.content for message in chat.messages]
    assert kept == [text for question in questions[chat.dropped :] for text in (question, "Yes.")]
    asked = [{"role": "system", "content": "Be kind."}, *chat.messages[:-1]]
    assert model.last.prompt_tokens == len(model.bundle.tokenizer.encode_chat(asked))
    with pytest.raises(sparkport.SparkportError, match="context is 160"):
        chat.say("z" * 200)
    assert [message.content for message in chat.messages] == kept


def test_the_interactive_chat_takes_the_results_of_calls(cli, folders, model, monkeypatch, tmp_path):
    dictate(monkeypatch, model, f"</think>{CALL}")
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Time?\nNoon\n"))
    asked, reply = [], type(model).reply
    monkeypatch.setattr(type(model), "reply", lambda *given: asked.append(given[1]) or reply(*given))
    run = cli("generate", folders[1], "--tools", tools)
    assert run.status == 0 and "on a line of its own: now" in run.err
    _, call, result = asked[1]
    assert (result.role, result.content, result.tool_call_id) == ("tool", "Noon", call.tool_calls[0].id)
