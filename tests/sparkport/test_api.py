import inspect
import json

import pytest
import typer
from transformers import AutoTokenizer

import sparkport
from sparkport import api
from sparkport.api.arguments import SourceFlags
from sparkport.commands import app

COMMANDS = typer.main.get_command(app).commands
ONLY_FOR_A_TERMINAL = {"json", "verbose", "more_acts", "folder"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_a_keyword_with_the_same_default(name):
    keywords = inspect.signature(getattr(api, {"eval": "evaluate"}.get(name, name.replace("-", "_")))).parameters
    build = inspect.signature(api.build).parameters
    takes_a_source = any(keyword.kind is keyword.VAR_KEYWORD for keyword in keywords.values())
    for flag in COMMANDS[name].params:
        if flag.name in ONLY_FOR_A_TERMINAL or (takes_a_source and flag.name in SourceFlags.__annotations__):
            continue
        if name == "compare" and flag.name not in keywords:  # it passes these on to build, and None leaves them out
            assert flag.default in (None, build[flag.name.replace("calibration_text", "text")].default), flag.name
            continue
        default = keywords[flag.name].default
        if default is inspect.Parameter.empty:
            assert flag.required or (name, flag.name) == ("generate", "prompt"), flag.name  # without one, it chats
        else:
            assert not flag.required and str(default) == str(flag.default), flag.name


def test_a_record_is_what_json_prints(cli, w8_bundle):
    result = api.evaluate(str(w8_bundle), windows=2, max_kl=1e-9)
    run = cli("eval", w8_bundle, "--windows", 2, "--max-kl", 1e-9, "--json")
    assert (run.status, run.json) == (1, json.loads(result.model_dump_json()))
    assert "--max-kl" in result.failure and api.evaluate(w8_bundle, windows=2, max_kl=1).failure is None


@pytest.mark.parametrize("keywords", [{"windows": 0}, {"windows": "many"}, {"modle": "x"}, {"text": 3}])
def test_a_bad_argument_is_named(fp32_bundle, keywords):
    with pytest.raises(api.SparkportError, match=next(iter(keywords))):
        api.evaluate(fp32_bundle, **keywords)


def test_a_loaded_model_tokenises_and_decodes_as_transformers_does(checkpoint, fp32_bundle):
    theirs, text = AutoTokenizer.from_pretrained(checkpoint), "the <|user|>rain, 雨<|end|>"
    with sparkport.load(fp32_bundle) as model:
        assert (ids := model.tokenize(text)) == theirs.encode(text)
        assert model.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
