"""What a family's template writes as an assistant's turn is read back as the message that it came from.

The published templates come from llama.cpp's source, so those cases are slow. The quick ones use short stand-ins.
"""

import itertools
import json
import random
import re
from dataclasses import dataclass

import pytest
import tokenizers

from sparkport.models.source import open_checkpoint
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.reply import Reply
from sparkport.runtime.generate.task import Generation, Task
from sparkport.runtime.language.messages import Conversation
from sparkport.runtime.language.parts import Splitter
from sparkport.runtime.language.prompt import chat_prompt
from sparkport.runtime.language.response_template import own_markup
from sparkport.runtime.language.tokenizer import ChatFormat, Tokenizer
from sparkport.validate.gate.cases import final_answer
from tests.models.test_llama_cpp import llama_cpp  # noqa: F401
from tests.tiny import EOS, SMOL, write_checkpoint

WORDS = ["Oslo", "7", "1.5", "true", "False", "null", "é你", "a b", "x\ny", '"q"', "{k: 1}", "[1]", "<b>", "\\", "a,b:"]
TYPES = {
    "text": {"type": "string"},
    "code": {"$ref": "#/$defs/code"},
    "word": {"enum": WORDS},
    "either": {"oneOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]},
    "both": {"allOf": [{"$ref": "#/$defs/code"}]},
    "count": {"type": "integer"},
    "share": {"type": "number"},
    "flag": {"type": "boolean"},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "more": {"type": "object"},
}
PROPERTIES = {key: {"description": key} | schema for key, schema in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"code": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Do it.", "parameters": PARAMETERS}}
    for name in ("send", "get_time-2")
]
ASKED = [{"role": "user", "content": "Hi"}]


@dataclass
class Family:
    end: str = r"<\|im_end\|>"
    special: str = ""
    thought: str | None = None
    """This is "field" if the template writes `reasoning_content`, or else how the model's content holds a thought."""
    calls: int = 3
    text_beside_calls: bool = True
    thinks_only_to_call: bool = False


THINK = "<think>\n{}\n</think>\n{}"
GEMMA = Family(
    r"<turn\|>|<\|tool_response>", '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>', "field", 3, True, True
)
MISTRAL = Family(re.escape(EOS), "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]", "[THINK]{}[/THINK]{}")
GRANITE, LLAMA = Family(r"<\|end_of_text\|>", "<|tool_call|>"), Family(r"<\|eot_id\|>", "", None, 1, False)
PUBLISHED = {
    "Spark2.5": Family("<｜end▁of▁sentence｜>", thought="field"),
    "Qwen-Qwen2.5-7B-Instruct": Family(),
    "Qwen-Qwen3-0.6B": Family(thought="field"),
    "Qwen3-Coder": Family(),
    "Qwen3.5-4B": Family(thought="field"),
    "HuggingFaceTB-SmolLM3-3B": Family(thought=THINK),
    "google-gemma-2-2b-it": Family("<end_of_turn>"),
    "google-gemma-4-31B-it": GEMMA,
    "meta-llama-Llama-3.1-8B-Instruct": LLAMA,
    "meta-llama-Llama-3.2-3B-Instruct": LLAMA,
    "microsoft-Phi-3.5-mini-instruct": Family(r"<\|end\|>"),
    "mistralai-Mistral-Nemo-Instruct-2407": Family(re.escape(EOS), "[TOOL_CALLS]", text_beside_calls=False),
    "Mistral-Small-3.2-24B-Instruct-2506": Family(MISTRAL.end, MISTRAL.special, text_beside_calls=False),
    "mistralai-Ministral-3-14B-Reasoning-2512": MISTRAL,
    "ibm-granite-granite-3.3-2B-Instruct": Family(
        GRANITE.end, GRANITE.special, "<think>{}</think><response>{}</response>"
    ),
    "ibm-granite-granite-4.0": Family(GRANITE.end),
}


def stand_in(turn):
    loop = "{% for m in messages %}<|{{ m.role }}|>" + turn + "{{ eos_token }}{% endfor %}"
    return loop + "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def each_call(call):
    return (
        "{{ m.content }}{% for f in m.tool_calls | default([]) | map(attribute='function') %}" + call + "{% endfor %}"
    )


STAND_INS = {
    "spark": (
        each_call(
            "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
            "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
        ),
        Family(re.escape(EOS), thought=THINK),
    ),
    "mistral": (each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), MISTRAL),
    "phi-4-mini": (
        "{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}",
        Family(re.escape(EOS), "<|tool_call|> <|/tool_call|>"),
    ),
}


@pytest.fixture(scope="module")
def tokenizer_of(checkpoint):
    def tokenizer_of(template, special=""):
        vocabulary = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        vocabulary.add_special_tokens(special.split())
        return Tokenizer(vocabulary.to_str(), ChatFormat(template=template, bos=0, eos=1, stop=(1,)))

    return tokenizer_of


def some_message(rng, family):
    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))

    def arguments():
        values = dict.fromkeys(("code", "word", "both"), rng.choice(WORDS)) | {"text": text(), "limit": None}
        values |= {"either": rng.choice([[1, 2], "7"]), "count": rng.randint(-9, 2**40), "share": rng.random()}
        values |= {"flag": rng.random() < 0.5, "more": {"a": [text(), None, True, {"b": 1}]}}
        return dict(rng.sample(sorted(values.items()), rng.randint(0, 6)))

    calls = [(rng.choice(["send", "get_time-2"]), arguments()) for _ in range(rng.randint(0, family.calls))]
    thinks = family.thought and (calls or not family.thinks_only_to_call) and rng.random() < 0.7
    speaks = not calls or (family.text_beside_calls and rng.random() < 0.6)
    return text() if thinks else None, text() if speaks else None, calls


def written(tokenizer, family, thought, content, calls):
    """The prompt, and what the template adds to it for this message."""
    message = {"role": "assistant", "content": content or ""}
    if thought and family.thought == "field":
        message["reasoning_content"] = thought
    elif thought:
        message["content"] = family.thought.format(thought, content or "")
    message["tool_calls"] = [{"id": "abcdefghi", "function": {"name": n, "arguments": a}} for n, a in calls]

    def render(messages, **variables):
        tokens = chat_prompt(tokenizer, Conversation.of(messages, TOOLS), variables, parse_special=True)
        return tokenizer._tokenizer.decode(tokens, skip_special_tokens=False)

    for thinking in (True, False):
        prompt = render(ASKED, add_generation_prompt=True, enable_thinking=thinking)
        if (whole := render([*ASKED, message], enable_thinking=thinking)).startswith(prompt):
            return prompt, re.split(family.end, whole.removeprefix(prompt))[0]
    raise AssertionError(whole)


def parts_of(message):
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return json.dumps([message.reasoning_content, message.content, calls], sort_keys=True)  # where 1 is not True


def replied(tokenizer, prompt, answer):
    report, tokens = Generation("cpu", 1), [*tokenizer.encode(answer), tokenizer.chat.stop[0]]

    def chosen():
        for count, token in enumerate(tokens, 1):
            report.finish = "stop" if count == len(tokens) else None
            yield token, None

    task = Task(tokenizer.encode(prompt), Options(tools=TOOLS), None, False, (), 0, 0, report)
    assert "".join(Reply(tokenizer, task, chosen()).text()) == answer
    return report.message


def check_round_trips(tokenizer, family, count):
    rng = random.Random(0)
    for _ in range(count):
        message = some_message(rng, family)
        (prompt, answer), expected = written(tokenizer, family, *message), json.dumps(message, sort_keys=True)
        assert parts_of(replied(tokenizer, prompt, answer)) == expected, answer
        split = Splitter(tokenizer.dialect, prompt.rstrip().endswith("<think>") or None, TOOLS)
        edges = [0, *sorted(rng.choices(range(len(answer)), k=rng.randint(0, 40))), len(answer)]
        pieces = [split(answer[start:stop]) for start, stop in itertools.pairwise(edges)] + [split("", "stop")]
        assert parts_of(split.message) == expected, answer
        assert "".join(piece.content for piece in pieces) == (message[1] or "")


@pytest.mark.parametrize("name", STAND_INS)
def test_a_message_is_read_back_through_a_stand_in(tokenizer_of, name):
    turn, family = STAND_INS[name]
    check_round_trips(tokenizer_of(stand_in(turn), family.special), family, 25)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_message_is_read_back_through_the_published_template(tokenizer_of, llama_cpp, name):  # noqa: F811
    template = (llama_cpp / "models" / "templates" / f"{name}.jinja").read_text("utf-8")
    tokenizer = tokenizer_of(template, PUBLISHED[name].special)
    check_round_trips(tokenizer, PUBLISHED[name], 100)
    call = {"id": "abcdefghi", "function": {"name": "send", "arguments": {"text": "Tromsø"}}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Delivered"}
    chat = Conversation.of([*ASKED, {"role": "assistant", "tool_calls": [call]}, result], TOOLS)
    assert re.search("(?s)Tromsø.*Delivered", tokenizer.decode(chat_prompt(tokenizer, chat, {})))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "family"), [(SMOL, Family()), ("ibm-granite/granite-3.1-1b-a400m-instruct", GRANITE)]
)
def test_a_message_is_read_back_through_a_published_tokenizer(model, family):
    check_round_trips(open_checkpoint(model).tokenizer(), family, 200)


@pytest.mark.parametrize(("opening", "close"), [("<think>", "</think>"), ("<|channel>thought\n", "<channel|>")])
def test_the_gate_judges_what_follows_a_familys_thought(tokenizer_of, opening, close):
    tokenizer = tokenizer_of("", GEMMA.special * ("channel" in close))
    turns = [("Hi", f"{opening}7"), (opening, "7"), ("Hi", " 7\n"), ("Hi", f"{opening}1{close} 7")]
    assert [final_answer(tokenizer, *map(tokenizer.encode, turn)) for turn in turns] == ["", "", "7", "7"]


ANSWERS = {
    "qwen3": '<think>Hm.</think>Wait.\n<tool_call>\n{"name": "send", "arguments": {"count": 2}}\n</tool_call>',
    "qwen3_5": "<think>Hm.</think>Wait.<tool_call>\n<function=send>\n<parameter=flag>\nFalse\n</parameter>\n"
    "<parameter=text>\n7\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:send{more:{a:[<|"|>b:}<|"|>,1]}}<tool_call|>',
}


@pytest.mark.parametrize("family", ANSWERS)
def test_a_response_template_reads_what_transformers_reads(tokenizer_of, family):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    from transformers.utils.chat_parsing import parse_response

    template = next(found for families, found in _RESPONSE_TEMPLATE_FALLBACKS.items() if family in families)
    theirs = parse_response(ANSWERS[family], template, prefix="", tools=TOOLS)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in theirs["tool_calls"]]
    for markup in (own_markup(template), tokenizer_of("", GEMMA.special * (family == "gemma4")).dialect):
        split = Splitter(markup, None, TOOLS)
        split(ANSWERS[family], "stop")
        assert parts_of(split.message) == json.dumps(["Hm.", theirs["content"], calls], sort_keys=True)


def test_a_checkpoints_own_markers_come_first_or_get_a_warning(tmp_path, capsys):
    def tokenizer(**fields):
        file = write_checkpoint(tmp_path, num_hidden_layers=1) / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"response_template": {"fields": fields}}))
        stored = open_checkpoint(str(tmp_path)).tokenizer()
        return Tokenizer(stored.tokenizer_json, ChatFormat.model_validate_json(stored.chat.model_dump_json()))

    calls = {"open_pattern": r"\s*@@(?P<name>\w+)", "close": ["@@"], "content": "json"}
    own = tokenizer(thinking={"open": "((", "close": "))"}, tool_calls=calls)
    assert parts_of(replied(own, "a", '((Hm))@@send{"count": 1}@@')) == '["Hm", null, [["send", {"count": 1}]]]'
    assert not capsys.readouterr().err
    for odd in (calls | {"content": "kv-lines"}, calls | {"open_pattern": "(a|b)"}, [1]):
        assert tokenizer(tool_calls=odd).chat.markup is None
        assert "response_template is not used" in capsys.readouterr().err
