"""A tiny bundle whose template takes tools, and a way to put words in its mouth."""

import itertools
import json

from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.generate.sampling import Sampler
from tests.bundles import float_bundle
from tests.tiny import TEMPLATE, write_checkpoint

CONFIG = {"eos_token_id": 1, "repetition_penalty": 1.5}
PLACE = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Tromsø"]}}, "required": ["city"]}
PARAMETERS = {
    "type": "object",
    "properties": {"place": {"$ref": "#/$defs/place"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["place", "days"],
    "additionalProperties": False,
    "$defs": {"place": PLACE | {"additionalProperties": False}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def talking_bundle(folder):
    """The checkpoint and its bundle."""
    source = write_checkpoint(folder / "model", "llama", num_hidden_layers=1, tie_word_embeddings=False)
    tools = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    (source / "chat_template.jinja").write_text(TEMPLATE.replace("Help.", tools), encoding="utf-8")
    (source / "generation_config.json").write_text(json.dumps(CONFIG))
    return source, float_bundle(source, folder / "bundle", context=160, chunk=16, draft=8).folder


def dictate(monkeypatch, model, text):
    """Have every answer be `text`."""
    tokens = [*model.tokenize(text), 1]

    def pick(sampler, logits):
        return tokens[next(vars(sampler).setdefault("place", itertools.count()))]

    monkeypatch.setattr(Sampler, "__call__", pick)


def answerable_case(source, file):
    """Make the likeliest second tokens of an answer the model's stop tokens, and write a gate's case for it."""
    checkpoint = open_checkpoint(str(source))
    prompt = checkpoint.tokenizer().encode_chat([{"role": "user", "content": "Hi"}], thinking=False)
    reference = Reference(checkpoint)
    [first] = reference.generate(prompt, 1, ())
    stops = [int(token) for token in reference.logits([*prompt, first])[-1].argsort()[-3:] if token != first]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    file.write_text('[{"prompt": "Hi", "expect": "(?s).", "max_tokens": 8, "thinking": false}]')
    return file
