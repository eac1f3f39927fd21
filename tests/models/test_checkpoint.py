import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from sparkport.models.checkpoint import Source
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.models.editing import edit_json, edit_tensors, read_all, tensors_of
from tests.tiny import TEMPLATE, write_checkpoint


@pytest.mark.parametrize(("dtype", "shards"), [("bfloat16", 1), ("float16", 3), ("float32", 2)])
def test_weights_are_the_files_under_common_names(tmp_path, dtype, shards):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, dtype=dtype, shards=shards))
    stored = tensors_of(tmp_path)
    q, k, v = np.split(stored["model.layers.2.self_attn.q_k_v_proj.weight"], [128, 192])
    expected = {
        "layer2.q_proj.weight": q,
        "layer2.k_proj.weight": k,
        "layer2.v_proj.weight": v,
        "layer3.o_proj.weight": stored["model.layers.3.self_attn.out_proj.weight"],
        "layer0.mlp_norm.weight": stored["model.layers.0.post_attention_layernorm.weight"],
        "head.weight": stored["model.embedding.weight"],
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(checkpoint.weight(name), values.astype(np.float32), strict=True)
        assert checkpoint.raw(name).dtype == values.dtype
        assert checkpoint.raw(name, slice(5, 9)).tobytes() == values[5:9].tobytes()
    checkpoint.weight("head.weight")[:] = 0
    rows = [7, 299, 7, 0]
    np.testing.assert_array_equal(checkpoint.embed(rows), expected["head.weight"][rows].astype(np.float32))
    assert not checkpoint.random
    assert checkpoint.quantised is None


@pytest.mark.parametrize("token", [-1, 300])
def test_a_token_outside_the_table_is_refused(tmp_path, token):
    with pytest.raises(SparkportError, match="outside the vocabulary"):
        open_checkpoint(write_checkpoint(tmp_path)).embed([1, token])


def test_harmless_tensors_change_nothing(tmp_path):
    before = read_all(open_checkpoint(write_checkpoint(tmp_path)))
    table = tensors_of(tmp_path)["model.embedding.weight"]
    strays = ("model.layers.0.self_attn.rotary_emb.inv_freq", "draft_model.layers.0.weight")
    renamed = {"model.embedding.weight": None, "model.embed_tokens.weight": table}
    edit_tensors(tmp_path, renamed | {name: np.zeros_like(table) for name in strays})
    np.testing.assert_equal(read_all(open_checkpoint(tmp_path)), before)


def test_the_fingerprint_follows_the_weights_and_the_spec_but_not_the_sharding(tmp_path):
    names = ["layer0.v_proj.weight", "final_norm.weight"]

    def fingerprint(folder, names=names, **options):
        return open_checkpoint(write_checkpoint(tmp_path / folder, **options)).fingerprint(names)

    plain = fingerprint("a")
    assert fingerprint("b", names[::-1], shards=3) == plain
    others = {fingerprint("c", seed=1), fingerprint("d", sliding_window=9), fingerprint("e", names[:1])}
    assert len(others | {plain}) == 4


def test_random_weights_are_seeded_realistic_and_consistent_in_any_range(tmp_path):
    config = write_checkpoint(tmp_path, "qwen2", hidden_size=90, vocab_size=20000) / "config.json"
    checkpoint = open_checkpoint(Source(config=str(config)))
    table = checkpoint.weight("embedding.weight")
    assert checkpoint.random
    assert (checkpoint.tokenizer(), checkpoint.first_token) == (None, 0)
    assert checkpoint.raw("head.weight", slice(1)).dtype == ml_dtypes.bfloat16
    assert table.std() == pytest.approx(90**-0.5, rel=0.01)
    assert checkpoint.weight("final_norm.weight").mean() == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(open_checkpoint(Source(config=str(config))).embed([19999, 3]), table[[19999, 3]])
    np.testing.assert_array_equal(checkpoint.weight("head.weight", slice(5000, 13001)), table[5000:13001])
    assert not np.array_equal(checkpoint.weight("layer0.up_proj.weight"), checkpoint.weight("layer1.up_proj.weight"))


def test_the_origin_reopens_from_anywhere_and_a_tilde_is_home(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "mes modèles")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    opened = [
        open_checkpoint("mes modèles"),
        open_checkpoint("~/mes modèles/"),
        open_checkpoint(Source(config="~/mes modèles/config.json", weights="mes modèles")),
    ]
    monkeypatch.chdir(tmp_path.parent)
    reopened = [open_checkpoint(checkpoint.source) for checkpoint in opened]
    assert len({checkpoint.fingerprint(["head.weight"]) for checkpoint in opened + reopened}) == 1
    assert {checkpoint.name for checkpoint in reopened} == {"mes modèles"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    clean = open_checkpoint(write_checkpoint(tmp_path / "clean", shards=2))
    folder = write_checkpoint(tmp_path / "windows", shards=2)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    saved = open_checkpoint(folder)
    assert saved.fingerprint(saved.places) == clean.fingerprint(clean.places)
    assert saved.tokenizer().chat == clean.tokenizer().chat


def test_the_tokenizer_gathers_its_parts(tmp_path):
    write_checkpoint(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, 1])
    chat = open_checkpoint(tmp_path).tokenizer().chat
    assert (chat.template, chat.bos, chat.eos, chat.stop) == (TEMPLATE, 0, 1, (2, 1))


def test_without_a_bos_token_the_first_token_is_the_templates(tmp_path):
    (write_checkpoint(tmp_path, "qwen3") / "chat_template.jinja").unlink()
    templates = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": "<|user|>hi"}]
    edit_json(tmp_path / "tokenizer_config.json", bos_token=None, chat_template=templates)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.tokenizer().chat.bos is None
    assert [checkpoint.first_token] == checkpoint.tokenizer().encode("<|user|>")


def test_memory_follows_what_is_read(tmp_path):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, vocab_size=1 << 17))
    tracemalloc.start()
    checkpoint.fingerprint(["head.weight"])
    checkpoint.embed([0, 100000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "model.safetensors").stat().st_size / 4


def test_reading_needs_no_torch_and_the_reference_says_that_it_does(tmp_path):
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = sys.modules["scipy"] = None
from sparkport import models
import sparkport.models.activations, sparkport.models.reference, sparkport.models.source
import sparkport.validate.gate.packed.packing
checkpoint = models.source.open_checkpoint(sys.argv[1])
print(checkpoint.embed([checkpoint.first_token]).shape[1])
models.reference.Reference(checkpoint)
"""
    command = [sys.executable, "-c", script, str(write_checkpoint(tmp_path))]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert json.loads(run.stdout) == 64
    assert "SparkportError: The fp32 reference needs torch" in run.stderr
