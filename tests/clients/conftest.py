"""Tiny packages for the clients: one that says noise through sliding windows, and one that recites a tool call."""

import json

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from sparkport.api import choices
from tests.tiny import TEMPLATE, write_checkpoint

pytest.importorskip("onnxruntime_genai")

RECITED = ["<think>", "Hm.", "</think>", "Sure.", "<tool_call>", '{"name": "now", "arguments": {"zone": "Tromsø"}}']
RECITED += ["</tool_call>", "<|end|>"]
# With these in its template, a model has every form of call.
SIGNS = "{# <tool_call|> [ARGS] [TOOL_CALLS] <|/tool|> <|tool_call|> #}"


def package_of(make, source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choices, "SHORTER_CONTEXTS", (64,))
        bundle = make("build", "--model", source, "--recipe", "fp32", "--context", 160, "--chunk", 16, "--draft", 8)
    return make("package", bundle, "--cpu", "--system", "Be very brief.")


@pytest.fixture(scope="session")
def noisy(make, checkpoint):
    return package_of(make, checkpoint)


@pytest.fixture(scope="session")
def reciting(make, tmp_path_factory):
    """Its head maps the embedding of each piece of RECITED to the next piece, whatever came before."""
    shape = {"num_hidden_layers": 1, "tie_word_embeddings": False, "vocab_size": 310}
    source = write_checkpoint(tmp_path_factory.mktemp("reciting"), "llama", dtype="float32", **shape)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(piece, normalized=False) for piece in RECITED[1:-1]])
    tokenizer.add_special_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save(str(source / "tokenizer.json"))
    weights, ids = load_file(source / "model.safetensors"), [tokenizer.token_to_id(piece) for piece in RECITED]
    weights["model.embed_tokens.weight"][ids[:-1]] = 1000 * np.eye(len(ids) - 1, 64)
    weights["lm_head.weight"][ids[1:]] = 3 * np.eye(len(ids) - 1, 64)
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    tools = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    (source / "chat_template.jinja").write_text(TEMPLATE.replace("Help.", tools) + SIGNS)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    return package_of(make, source)
