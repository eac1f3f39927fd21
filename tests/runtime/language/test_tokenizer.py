import random

import pytest
import tokenizers
from tokenizers import decoders, normalizers, processors

from sparkport.runtime.language.tokenizer import ChatFormat, Tokenizer, first_token
from tests.tiny import BOS, EOS, PAD

NAMES = {"bos_token": BOS, "eos_token": EOS, "pad_token": PAD, "unk_token": "<think>"}
TOOLS = [{"function": {"parameters": {"type": "object"}, "name": "weather", "description": "<é>"}, "type": "function"}]
DOCUMENTS = [{"title": "Oslo", "text": "It rains."}]
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": "Tromsø"}}}
CHAT = [
    {"role": "user", "content": "Rain?", "name": "Ann", "mood": "calm"},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "Look it up."},
    {"role": "tool", "content": "No.", "tool_call_id": "a"},
    {"role": "assistant", "content": "No.", "tool_calls": None},
]
TEMPLATES = {
    "generation": "{% set x = 1 %}{% for m in messages %}\n  {% generation %}\n{% set x = 2 %}{{ m.content }}\n"
    "{%- endgeneration %}\n{{ x }}{% endfor %}",
    "names": "{{ bos_token }}{{ pad_token }}{{ unk_token }}{{ eos_token }}{{ sep_token is defined }}",
    "tools": "{{ tools is none }}{{ tools | tojson(indent=2) }}{{ documents | tojson }}",
    "messages": "{% for m in messages %}{{ m | tojson(sort_keys=true) }}{{ 'tool_calls' in m }}{% endfor %}",
}


@pytest.fixture(scope="module")
def vocabulary(checkpoint):
    return (checkpoint / "tokenizer.json").read_text("utf-8")


@pytest.fixture(scope="module")
def judge(checkpoint):
    import transformers

    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(checkpoint / "tokenizer.json"), **NAMES)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("given", [{}, {"tools": TOOLS, "documents": DOCUMENTS}])
def test_a_chat_has_transformers_tokens(vocabulary, judge, name, given):
    ours = Tokenizer(vocabulary, ChatFormat(template=TEMPLATES[name], special_tokens=NAMES))
    expected = judge.apply_chat_template(CHAT, chat_template=TEMPLATES[name], add_generation_prompt=True, **given)
    assert ours.encode_chat(CHAT, **given) == expected["input_ids"]


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_tools_choose_the_named_template(vocabulary, judge, monkeypatch, tools):
    monkeypatch.setattr(judge, "chat_template", {"default": "plain", "tool_use": "armed"})
    ours = Tokenizer(vocabulary, ChatFormat(template="plain", templates={"tool_use": "armed"}))
    assert ours.render_chat(CHAT, tools=tools) == judge.apply_chat_template(CHAT, tools=tools, tokenize=False)


def test_openais_wire_forms_reach_a_template_that_knows_none_of_them(vocabulary):
    template = "{% for m in messages %}{{ m.role + ':' + m.content }}{{ m.tool_calls | map(attribute="
    template += "'function.arguments.city') | join }} {% endfor %}"
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = [{"role": "developer", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    assert Tokenizer(vocabulary, ChatFormat(template=template)).render_chat(chat) == "system:Hi assistant:Oslo "


@pytest.mark.parametrize(
    ("template", "adds_bos", "expected"),
    [
        ("<|user|>{{ messages[0].content }}", True, "<|user|>"),
        ("{{ bos_token }}{{ messages[0].content }}", False, BOS),
        ("{{ messages[0].content }}", False, None),
        ("{{ raise_exception('no system message') }}", True, BOS),
        (None, True, BOS),
        (None, False, None),
    ],
)
def test_the_first_token_is_one_that_really_comes_first(vocabulary, template, adds_bos, expected):
    words = tokenizers.Tokenizer.from_str(vocabulary)
    if adds_bos:
        words.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    tokenizer = Tokenizer(words.to_str(), ChatFormat(template=template, bos=0))
    assert first_token(tokenizer, 7) == (expected and words.token_to_id(expected))


def sentencepiece():
    words = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, merges, byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    made.add_special_tokens(["<s>"])
    return made


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_stream_joins_to_the_decoded_text_however_its_characters_break(vocabulary, kind):
    words = sentencepiece() if kind == "sentencepiece" else tokenizers.Tokenizer.from_str(vocabulary)
    tokenizer, rng = Tokenizer(words.to_str(), ChatFormat()), random.Random(0)
    sound = tokenizer.encode("a b  a\n😀 b你好 ab")
    for _ in range(300):
        prompt = tokenizer.encode(rng.choice(["", "a", "😀 b", "b "]))
        tokens = [rng.choice([token] * 9 + [0, 999, rng.choice(sound)]) for token in sound[rng.randrange(9) :]]
        stream = tokenizer.stream(after=prompt)
        text = "".join(map(stream, tokens)) + stream.flush()
        assert words.decode(prompt) + text == words.decode(prompt + tokens)


def test_a_stream_holds_back_only_an_unfinished_character(vocabulary):
    tokenizer = Tokenizer(vocabulary, ChatFormat())
    assert list(map(tokenizer.stream(), tokenizer.encode("a你!"))) == ["a", "", "", "你", "!"]
