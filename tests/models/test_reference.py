import json

import ml_dtypes
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from sparkport.models.modeling import lazy_model, loading
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.models.by_the_spec import layer_stages
from tests.models.editing import IDS, LLAMA3, snr, tensors_of
from tests.tiny import SHARED, needs_shared, write_checkpoint


def reference_of(folder, architecture="spark", **keys):
    return Reference(open_checkpoint(write_checkpoint(folder, architecture, **keys)))


@needs_shared
def test_spark_agrees_with_the_vendors_code():
    reference = Reference(open_checkpoint(SHARED / "models/spark-tiny"))
    expected = np.load(SHARED / "models/spark-tiny-expected/logits.npz")
    assert snr(expected["logits"], reference.logits(expected["token_ids"])) > 110
    tokenizer = reference.checkpoint.tokenizer()
    prompt = tokenizer.encode_chat([{"role": "user", "content": "Calculate 17 * 23. Give only the answer."}])
    reply = reference.generate(prompt, 80, tokenizer.chat.stop)
    assert tokenizer.decode(reply).endswith("</think>391")
    assert reply[-1] == 1


def rotary(full, sliding):
    return {
        "full_attention": {"partial_rotary_factor": full, "rope_theta": 3e5},
        "sliding_attention": {"partial_rotary_factor": sliding, "rope_theta": 500},
    }


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"tie_word_embeddings": False, "num_attention_heads": 6, "num_key_value_heads": 1, "sliding_window": 5},
        {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 16, "rope_parameters": rotary(1.0, 0.5)},
        {"layer_types": ["full_attention", "sliding_attention"] * 2, "rope_parameters": rotary(0.75, 0.125)},
    ],
)
def test_spark_agrees_with_mlx_lm(tmp_path, keys):
    mx = pytest.importorskip("mlx.core")
    spark = pytest.importorskip("mlx_lm.models.spark2_5")
    mx.disable_compile()  # on a CPU that would call a C++ compiler
    reference = reference_of(tmp_path, dtype="float32", **keys)
    model = spark.Model(spark.ModelArgs.from_dict(json.loads((tmp_path / "config.json").read_text())))
    model.load_weights([(name, mx.array(values)) for name, values in tensors_of(tmp_path).items()])
    assert snr(np.array(model(mx.array([IDS])))[0], reference.logits(IDS)) > 100


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("llama", {"rope_scaling": LLAMA3}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 2}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}),
        ("qwen3", {}),
    ],
)
def test_a_layer_at_a_time_equals_plain_transformers(tmp_path, architecture, keys):
    reference = reference_of(tmp_path, architecture, **keys)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = plain(torch.tensor([IDS]), output_hidden_states=True)
        generated = plain.generate(torch.tensor([IDS]), max_new_tokens=6, do_sample=False)
    assert snr(expected.logits[0].numpy(), reference.logits(IDS)) > 100
    assert snr(expected.hidden_states[3][0].numpy(), reference.hidden([IDS], 3)[0]) > 100
    assert reference.generate(IDS, 6, [1]) == generated[0, len(IDS) :].tolist()
    layer_types = getattr(plain.config, "layer_types", None) or ["full_attention"] * 4
    assert [kind == "sw" for kind in reference.checkpoint.spec.kinds] == ["sliding" in kind for kind in layer_types]


def test_generating_with_a_cache_equals_starting_again_past_the_window(tmp_path):
    reference = reference_of(tmp_path, tie_word_embeddings=False)
    tokens = reference.generate(IDS[:3], 20, ())
    assert len(set(tokens)) > 5
    assert tokens == reference.logits(IDS[:3] + tokens[:-1])[2:].argmax(-1).tolist()
    assert reference.generate(IDS[:3], 20, [tokens[4]]) == tokens[: tokens.index(tokens[4]) + 1]


def test_a_big_model_holds_one_layer_and_gives_the_same(tmp_path, monkeypatch):
    resident = reference_of(tmp_path)
    expected = resident.logits(IDS), resident.generate(IDS, 3, ())
    monkeypatch.setattr(lazy_model, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(loading, "_HEAD_BLOCK_ELEMENTS", 64 * 70)
    streamed = Reference(resident.checkpoint)
    assert snr(expected[0], streamed.logits(IDS)) > 120
    assert streamed.generate(IDS, 3, ()) == expected[1]
    layers = streamed._model.body.layers
    assert [any(not weight.is_meta for weight in layer.parameters()) for layer in layers] == [False] * 3 + [True]


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("spark", {}),
        ("spark", {"gate_attn_act_mode": "silu"}),
        ("spark", {"headwise_attn_output_gate": False}),
        ("qwen3", {}),
    ],
)
def test_each_stage_follows_from_those_before(tmp_path, architecture, keys):
    reference = reference_of(tmp_path, architecture, **keys)
    x = reference.hidden([IDS], 1)[0]
    shared = {}
    expected, found = layer_stages(reference.checkpoint, 1, x, None, shared), reference.stages(1, x)
    assert list(found) == list(expected)
    assert {name for name in found if snr(expected[name], found[name]) < 100} == set()
    (output,) = reference.layer(1, [x])
    assert min(map(snr, (expected["hidden"], *shared[1]), (output.hidden, output.keys, output.values))) > 100


def test_bf16_stages_are_rounded_before_the_next_uses_them(tmp_path):
    def bf16(values):
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)

    reference = reference_of(tmp_path)
    x = reference.hidden([IDS], 1)[0]
    exact = reference.stages(1, x) | reference.head_stages(x)
    s = reference.stages(1, x, bf16=True) | reference.head_stages(x, bf16=True)
    for name, values in s.items():
        np.testing.assert_array_equal(values, bf16(values))
        assert 30 < snr(exact[name], values) < 70, name
    np.testing.assert_array_equal(s["hidden"], bf16(s["attn_residual"] + s["down_proj"]))
    np.testing.assert_array_equal(s["mlp_product"], bf16(s["mlp_act"] * s["up_proj"]))
    np.testing.assert_equal(reference.stages(1, x) | reference.head_stages(x), exact)
    np.testing.assert_array_equal(exact["logits"], reference.head(x))


def test_a_config_that_transformers_rejects_gives_one_message(tmp_path):
    with pytest.raises(SparkportError, match=r"transformers rejects.*multiple"):
        reference_of(tmp_path, "llama", num_attention_heads=6).logits(IDS)
