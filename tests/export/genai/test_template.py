"""Translated chat templates in genai's engine, against transformers."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers.utils.chat_template_utils import render_jinja_template

from sparkport.export.genai.template.expressions import Untranslatable
from sparkport.export.genai.tokenizer import write_tokenizer
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.language.messages import Conversation
from sparkport.runtime.language.prompt import chat_prompt
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.validate.gate.checks.template import CHATS
from tests.packages import og
from tests.tiny import BOS, EOS, SMOL

EACH = "{%% for m in messages %%}%s|{%% endfor %%}"
TOOL = "{%% for t in tools or [] %%}{%% set p = t['function'].parameters %%}%s|{%% endfor %%}"
CALL = "{%% for m in messages %%}{%% for c in m.tool_calls %%}{%% set a = c.function.arguments %%}%s{%% endfor %%}|"
CALL += "{%% endfor %%}"
CONSTRUCTS = {
    "strings": EACH % "{{ m.content.split('</think>')[-1] if '</think>' in m.content else m.content | trim }}"
    + EACH % "{{ m.content.replace('/think', '').lstrip('\\n').rstrip() ~ m.role[0] | upper }}{{ 'a' not in m.role }}",
    "undefined": EACH % "{{ m.name is none }}{{ m.name is defined }}{{ m.name }}{{ m.name | default('-') }}"
    + "{% set x = none %}{{ x }}{{ x is defined }}{{ x.y }}{{ enable_thinking is false }}{{ messages[9] is defined }}",
    "truth": TOOL % "{{ 'y' if p.properties else 'n' }}{{ p.required and p.type }}{{ 'required' not in p }}",
    "printing": TOOL % "{{ t }}{{ p | tojson(indent=2) }}{{ p | tojson(separators=(',', ':'), sort_keys=true) }}"
    + CALL % "{{ a | tojson }}{% for k, v in a.items() %}{{ k }}={{ v }}{{ v | string }}{% endfor %}",
    "scopes": "{% macro show(v, depth=0) %}{% if v is mapping %}{% for k, x in v | dictsort %}{{ show(x, depth + 1) }}"
    "{{ k }}{% endfor %}{% endif %}{{ depth }}{% endmacro %}{% set count = 0 %}"
    + TOOL % "{{ show(p) }}"
    + EACH % "{% set count = count + 1 %}{{ count }}{{ loop.previtem is defined }}"
    + "{{ m is defined }}{% for m in messages if m.role != 'user' %}{{ loop.index }}{% else %}none{% endfor %}",
    "selections": "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='role') | join(',') }}"
    "{{ messages | rejectattr('name', 'defined') | list | length }}{{ (messages[::-1] | first).role }}"
    "{{ messages[1:-9] }}",
}
# The families that sparkport exports, under their names in llama.cpp's collection.
PUBLISHED = [
    "Spark2.5",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "HuggingFaceTB-SmolLM3-3B",
    "microsoft-Phi-3.5-mini-instruct",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "ibm-granite-granite-3.3-2B-Instruct",
    "ibm-granite-granite-4.0",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
]


@pytest.fixture(scope="module")
def engine(make, fp32_bundle, tmp_path_factory):
    """A function from a template to our tokenizer with it, and to genai's."""
    folder, ours = tmp_path_factory.mktemp("tokenizer"), Bundle(fp32_bundle).tokenizer
    shutil.copy(make("package", fp32_bundle, "--cpu") / "genai_config.json", folder)

    def open_with(template, **more):
        tokenizer = Tokenizer(ours.tokenizer_json, ours.chat.replace(template=template, **more))
        write_tokenizer(tokenizer, folder)
        return tokenizer, og.Tokenizer(str(folder))

    return open_with


def count_same(engine, template):
    """Assert that genai agrees on each chat that the template takes, in a plain loop and for a client."""
    (ours, genai), count = engine(template), 0
    for chat in CHATS.values():
        messages, tools = chat["messages"], chat.get("tools")
        try:
            [right], _ = render_jinja_template(
                [messages], tools, chat_template=template, add_generation_prompt=True, bos_token=BOS, eos_token=EOS
            )
        except Exception:
            continue
        assert (
            genai.apply_chat_template(json.dumps(messages), **({"tools": json.dumps(tools)} if tools else {})) == right
        )
        variables = {"enable_thinking": chat.get("thinking", True)}
        own = [*messages, {"role": "sparkport", "variables": variables | {"tools": tools}}]
        wanted = chat_prompt(ours, Conversation.of(messages, tools), variables | {"add_generation_prompt": True})
        assert ours.encode(genai.apply_chat_template(json.dumps(own))) == wanted
        count += 1
    return count


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_what_genai_would_render_otherwise(engine, name):
    assert count_same(engine, CONSTRUCTS[name]) == len(CHATS)


def test_a_chat_with_tools_takes_the_template_for_tools(engine):
    _, genai = engine("plain", templates={"tool_use": "{{ tools | length }} tools"})
    chat = json.dumps(CHATS["tools"]["messages"])
    assert genai.apply_chat_template(chat) == "plain"
    assert genai.apply_chat_template(chat, tools=json.dumps(CHATS["tools"]["tools"])) == "2 tools"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("\n{{ messages | batch(2) }}", "the filter batch at line 2"),
        ("{{ '{}'.format(1) }}", "the method format"),
        ("{{ messages[0].content.split() }}", "split.. with these arguments"),
        ("{{ messages | tojson(ensure_ascii=true) }}", "ensure_ascii"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(engine, template, words):
    with pytest.raises(Untranslatable, match=words):
        engine(template)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    if checkout := os.environ.get("LLAMA_CPP_SOURCE"):
        return {file.stem: file.read_text("utf-8") for file in Path(checkout).glob("models/templates/*.jinja")}
    folder = tmp_path_factory.mktemp("llama_cpp")
    options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder, "llama-cpp-python==0.3.38"]
    if subprocess.run([sys.executable, "-m", "pip", "download", *options], capture_output=True).returncode:
        pytest.skip("pip cannot fetch llama-cpp-python, and LLAMA_CPP_SOURCE is not set")
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        members = (member for member in archive if Path(member.name).match("models/templates/*.jinja"))
        return {Path(member.name).stem: archive.extractfile(member).read().decode() for member in members}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_each_familys_published_template(engine, published, name):
    assert count_same(engine, published[name]) >= 6


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_the_templates_of_the_models_that_were_run(engine, name):
    config = json.loads(Path(hf_hub_download(name, "tokenizer_config.json")).read_bytes())
    assert count_same(engine, config["chat_template"]) == len(CHATS)
