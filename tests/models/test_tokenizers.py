"""Tokenizer files in the forms that people hold, against AutoTokenizer on the same folder."""

import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from sparkport.models.architectures import ARCHITECTURES
from sparkport.models.files import Folder
from sparkport.models.source import open_checkpoint
from sparkport.models.tokenizer.reader import read_tokenizer
from sparkport.runtime.errors import SparkportError
from tests.models.editing import edit_json
from tests.models.writers import write_sentencepiece
from tests.tiny import write_checkpoint

TEXTS = [
    "the end",
    " a leading space",
    "it's 1234,\n\n1.  x =   5",
    "cafe\u0301 第三 🙂",
    "<|begin|>he<|turn|> the <|done|> in <|pad|><think> <|endoftext|><s>the</s> <unk> <eos><image>",
]
CHAT = [{"role": "user", "content": "the end"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
NAMES = "{{ bos_token }}{{ pad_token }}{{ unk_token }}{{ image_token }}{{ messages[0].content }}{{ eos_token }}"


def settings(folder, **changes):
    edit_json(folder / "tokenizer_config.json", **changes)


def resave(folder, change):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))


def as_saved(folder):
    pass


def added_only_in_the_config(folder):
    added = {"299": {"content": "<|turn|>", "special": True}, "305": {"content": "<|done|>", "rstrip": True}}
    again = {"294": {"content": "<think>", "lstrip": True, "rstrip": True, "normalized": False}}
    settings(folder, added_tokens_decoder=added | again, eos_token="<|done|>")


def older_files(folder):
    (folder / "added_tokens.json").write_text('{"<|done|>": 300, "<|turn|>": 299}')
    pad = {"content": "<|pad|>", "lstrip": True, "normalized": False}
    names = {"eos_token": "<|done|>", "pad_token": pad, "additional_special_tokens": ["<image>"]}
    (folder / "special_tokens_map.json").write_text(json.dumps(names))


def new_special_tokens(folder):
    unknown = {"__type": "AddedToken", "content": "<unk>", "lstrip": True, "normalized": True}
    settings(folder, unk_token=unknown, bos_token=None, extra_special_tokens={"image_token": "<image>"})


def truncated_and_padded(folder):
    resave(folder, lambda tokenizer: (tokenizer.enable_truncation(4), tokenizer.enable_padding(length=64)))


def own_splitting_and_bos(folder):
    def change(tokenizer):
        tokenizer.normalizer = normalizers.Lowercase()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), pre_tokenizers.ByteLevel()])
        tokenizer.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 0)])

    resave(folder, change)
    settings(folder, add_bos_token=False, add_eos_token=True)


def named_templates(folder):
    (folder / "chat_template.jinja").unlink()
    settings(folder, chat_template=[{"name": "tool_use", "template": "he"}, {"name": "default", "template": NAMES}])


def template_files(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools[0].function.name }}")
    settings(folder, chat_template="overruled")


def vocab_and_merges(folder):
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()


def agree(folder):
    from transformers import AutoTokenizer

    config = json.loads((folder / "config.json").read_text())
    theirs, ours = AutoTokenizer.from_pretrained(folder), read_tokenizer(Folder(folder), config, dict)
    an_apps = tokenizers.Tokenizer.from_str(ours.tokenizer_json)
    assert an_apps.get_vocab() == theirs.get_vocab()
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert ours.encode(text, special=True) == an_apps.encode(text).ids == ids
        assert an_apps.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    for tools in (None, TOOLS):
        ids = theirs.apply_chat_template(CHAT, tools=tools, add_generation_prompt=True).input_ids
        assert ours.encode_chat(CHAT, tools=tools) == ids
    assert (ours.chat.bos, ours.chat.eos) == (theirs.bos_token_id, theirs.eos_token_id)
    assert ours.chat.special_tokens == theirs.special_tokens_map and theirs.eos_token_id in ours.chat.stop


def small(folder, family="llama", **declared):
    write_checkpoint(folder, family, num_hidden_layers=1, vocab_size=640)
    (folder / "chat_template.jinja").write_text(NAMES)
    settings(folder, **declared)
    return folder


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "PreTrainedTokenizerFast"),
        ("llama", "GPT2Tokenizer"),
        ("llama", "GPTNeoXTokenizer"),
        ("llama", "LlamaTokenizerFast"),
        ("qwen2", "LlamaTokenizerFast"),
        ("qwen3", None),
    ],
)
@pytest.mark.parametrize(
    "variant",
    [
        *(as_saved, added_only_in_the_config, older_files, new_special_tokens, truncated_and_padded),
        *(own_splitting_and_bos, named_templates, template_files),
    ],
)
def test_byte_level_tokens_are_transformers(tmp_path, family, name, variant):
    variant(small(tmp_path, family, tokenizer_class=name))
    agree(tmp_path)


@pytest.mark.parametrize(("family", "name"), [("llama", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")])
def test_vocab_and_merges_stand_in_for_tokenizer_json(tmp_path, family, name):
    vocab_and_merges(small(tmp_path, family, tokenizer_class=name))
    added_only_in_the_config(tmp_path)
    agree(tmp_path)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A folder with only a tokenizer.model, and the tokenizer.json that transformers 4 wrote for such a one."""
    folder = small(tmp_path_factory.mktemp("pieces"))
    write_sentencepiece(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    older = tokenizers.Tokenizer.from_str(open_checkpoint(folder).tokenizer().tokenizer_json)
    older.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    older.pre_tokenizer = None
    return folder, older.to_str()


@pytest.mark.parametrize("with_json", [False, True])
@pytest.mark.parametrize(
    "declared",
    [
        {},
        {"legacy": True},
        {"add_prefix_space": False},
        {"tokenizer_class": "GemmaTokenizer"},
        {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"},
    ],
)
def test_sentencepiece_tokens_are_transformers(pieces, tmp_path, declared, with_json):
    folder = shutil.copytree(pieces[0], tmp_path / "model")
    if with_json:
        (folder / "tokenizer.json").write_text(pieces[1], "utf-8")
    settings(folder, **declared)
    agree(folder)


@pytest.mark.parametrize("model_type", [*ARCHITECTURES, "gemma3", "gemma4", "qwen3_5"])
@pytest.mark.parametrize("name", [None, "LlamaTokenizer"])
def test_each_family_gets_the_class_that_transformers_picks(pieces, tmp_path, model_type, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer.json").write_text(pieces[1], "utf-8")
    declared = {"tokenizer_class": name, "eos_token": "</s>", "chat_template": NAMES}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(declared))
    agree(tmp_path)


def test_qwen3_5_keeps_a_combining_mark_with_its_letter(pieces, tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "config.json").write_text(json.dumps(config := {"model_type": "qwen3_5"}))
    (tmp_path / "tokenizer.json").write_text(pieces[1], "utf-8")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    ours = tokenizers.Tokenizer.from_str(read_tokenizer(Folder(tmp_path), config, dict).tokenizer_json)
    theirs, text = AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer, "नमस्ते, สวัสดี!ี"
    assert ours.pre_tokenizer.pre_tokenize_str(text) == theirs.pre_tokenizer.pre_tokenize_str(text)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("merges.txt", None, "Save a tokenizer.json"),
        ("vocab.json", "[1", "Save a tokenizer.json"),
        ("tokenizer.json", '{"model": 3}', "tokenizer.json cannot be read: model"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"7": {}}}', "tokenizer_config.json.*decoder.7.content"),
    ],
)
def test_a_broken_tokenizer_is_refused(tmp_path, name, content, cause):
    vocab_and_merges(small(tmp_path, tokenizer_class="GPT2Tokenizer"))
    (tmp_path / name).write_text(content) if content else (tmp_path / name).unlink()
    with pytest.raises(SparkportError, match=cause):
        open_checkpoint(tmp_path).tokenizer()


def test_generation_settings_come_from_their_file_or_else_the_config(tmp_path):
    edit_json(small(tmp_path) / "config.json", temperature=0.5)
    edit_json(tmp_path / "generation_config.json", repetition_penalty=1.1, max_time=float("inf"), _from_model_config=1)
    expected = {"bos_token_id": 0, "eos_token_id": 1, "repetition_penalty": 1.1}
    assert open_checkpoint(tmp_path).tokenizer().chat.generation == expected
    (tmp_path / "generation_config.json").unlink()
    assert open_checkpoint(tmp_path).tokenizer().chat.generation == {"temperature": 0.5}


def test_an_ordinary_export_imports_neither_torch_nor_transformers(tmp_path):
    added_only_in_the_config(small(tmp_path / "model", "qwen2", tokenizer_class="Qwen2Tokenizer"))
    script = """
import sys
from sparkport import api
api.export(model=sys.argv[1], out=sys.argv[2], context=8)
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model", tmp_path / "bundle"], check=True)
