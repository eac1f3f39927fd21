"""Each family's lazy reference and spec against what `from_pretrained` computes."""

import json
import logging
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import warning_once

from sparkport.models.activations import write_activations
from sparkport.models.aux_inputs import AuxInputs
from sparkport.models.checkpoint import Source
from sparkport.models.modeling import lazy_model
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.engine.rotary import rotary_tables
from sparkport.runtime.errors import SparkportError
from tests.families import FAMILIES, HYBRIDS, config_of, write_model
from tests.models.by_the_spec import head_stages, layer_stages, side_inputs
from tests.models.editing import IDS, snr

GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"

each_family = pytest.mark.parametrize("family", FAMILIES)


def load_plain(model):
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    return plain.requires_grad_(False)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(family):
        folder = write_model(tmp_path_factory.mktemp(family), family)
        return open_checkpoint(folder), load_plain(folder)

    return make


@each_family
def test_the_reference_in_chunks_and_a_layer_at_a_time_equals_plain_transformers(made, monkeypatch, family):
    monkeypatch.setattr(lazy_model, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(lazy_model, "CHUNK_TOKENS", 11)
    checkpoint, plain = made(family)
    reference = Reference(checkpoint)
    tokens = reference.generate(IDS, 3, ())
    expected = plain(torch.tensor([IDS + tokens])).logits[0].numpy()
    assert snr(expected, reference.logits(IDS + tokens)) > 100
    assert tokens == expected[-4:-1].argmax(-1).tolist()


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in HYBRIDS])  # see test_hybrids.py
def test_the_spec_says_what_transformers_computes_at_every_stage(made, family):
    checkpoint, plain = made(family)
    reference, spec, aux, shared = Reference(checkpoint), checkpoint.spec, AuxInputs(IDS), {}
    x = checkpoint.embed(IDS) * spec.embedding_scale
    assert snr(reference.embed(IDS), x) > 120
    side = side_inputs(checkpoint, IDS) if spec.side else None
    for layer in range(spec.layers):
        expected, found = layer_stages(checkpoint, layer, x, side, shared), reference.stages(layer, x, aux)
        assert list(found) == list(expected)
        assert {name for name in found if snr(expected[name], found[name]) < 100} == set()
        x = expected["hidden"]
    expected, found = head_stages(checkpoint, x), reference.head_stages(x)
    assert min(snr(expected[name], found[name]) for name in expected) > 100
    assert snr(plain(torch.tensor([IDS])).logits[0].numpy(), expected["logits"]) > 100


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma3", {"layer_types": None, "sliding_window_pattern": 3, "attn_logit_softcapping": 0.5}),
        ("gemma3_multimodal", {"rope_theta": 500.0, "rope_local_base_freq": 50.0}),
        ("gemma4_moe", {"layer_types": None, "num_global_key_value_heads": 4}),
        ("gemma4_e2b", {"attention_k_eq_v": True, "use_double_wide_mlp": False, "num_kv_shared_layers": 1}),
        ("phi4", {"rope_scaling": {"type": "yarn", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}}),
        (
            "qwen3_moe",
            {"norm_topk_prob": True, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 8},
        ),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": False}),
    ],
)
def test_the_spec_follows_keys_in_their_published_spelling(tmp_path, family, keys):
    (write_model(tmp_path, family, **keys) / "config.json").write_text(json.dumps(config_of(family, **keys)))
    checkpoint, shared = open_checkpoint(tmp_path), {}
    x = checkpoint.embed(IDS) * checkpoint.spec.embedding_scale
    side = side_inputs(checkpoint, IDS) if checkpoint.spec.side else None
    for layer in range(checkpoint.spec.layers):
        x = layer_stages(checkpoint, layer, x, side, shared)["hidden"]
    expected = load_plain(tmp_path)(torch.tensor([IDS])).logits[0].numpy()
    assert snr(expected, head_stages(checkpoint, x)["logits"]) > 100
    assert snr(expected, Reference(checkpoint).logits(IDS)) > 100


@each_family
def test_rotary_tables_equal_transformers(made, family):
    checkpoint, plain = made(family)
    positions, rotary = np.arange(0, 512, 7), plain.get_decoder().rotary_emb
    axes = torch.tensor(positions).expand(*(3, 1) if "qwen3_5" in family else (1,), -1)
    for kind in set(checkpoint.spec.kinds) - {"delta", "conv"}:
        layer_type = [{"sw": "sliding_attention", "full": "full_attention"}[kind]] if "gemma" in family else []
        expected = rotary(torch.zeros(1), axes, *layer_type)
        for theirs, ours in zip(expected, rotary_tables(checkpoint.spec.rope[kind], positions), strict=True):
            assert ours.dtype == np.float32
            assert snr(theirs.numpy(), ours[0]) > 110


def test_a_layer_that_reads_anothers_k_and_v_runs_from_its_tokens_alone(made):
    checkpoint, plain = made("gemma4_e2b")
    reference, states = Reference(checkpoint), []
    with plain.model.layers[4].register_forward_hook(lambda _, x, y: states.extend((x[0][0].numpy(), y[0].numpy()))):
        cached = plain(torch.tensor([IDS]), use_cache=True).cache.layers[1]
    (output,) = reference.layer(4, states[:1], [AuxInputs(IDS)])
    assert snr(states[1], output.hidden) > 100
    assert snr(cached.keys[0].numpy(), output.keys[:, -cached.keys.shape[2] :]) > 100
    with pytest.raises(ValueError, match="AuxInputs"):
        reference.layer(4, states[:1])


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_the_reference_gives_no_advice_about_gpu_kernels(made, monkeypatch, caplog, family):
    reference = Reference(made(family)[0])
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    warning_once.cache_clear()
    caplog.clear()
    assert len(reference.generate(IDS[:4], 2, ())) == 2
    assert caplog.messages == []


def test_no_mask_spans_a_long_sequence(made):
    reference, rows = Reference(made("gemma3")[0]), []
    attention = reference._model.body.layers[0].self_attn
    attention.register_forward_pre_hook(
        lambda _, x, named: rows.append(named["attention_mask"].shape), with_kwargs=True
    )
    (x,) = reference.hidden([IDS * 50], 0)
    (output,) = reference.layer(0, [x])
    assert [shape[2:] for shape in rows] == [(512, 512), (512, 1024), (26, 1050)]
    assert output.keys.shape == (2, 1050, 32)


def test_longrope_is_refused_where_transformers_changes_the_past(made):
    checkpoint, plain = made("phi4")
    ids = (IDS * 25)[:513]
    within, past = (plain(torch.tensor([ids[:count]])).logits[0].numpy() for count in (512, 513))
    assert snr(within, Reference(checkpoint).logits(ids[:512])) > 100
    assert snr(within, past[:512]) < 30
    with pytest.raises(SparkportError, match=r"LongRoPE.*at most 512"):
        Reference(checkpoint).logits(ids)


@pytest.mark.parametrize("family", ["phi3", "qwen3_moe", "gemma3", "gemma4_e2b", "gemma4_moe"])
def test_bf16_stages_are_rounded_and_near_the_exact_ones(made, family):
    reference = Reference(made(family)[0])
    (x,) = reference.hidden([IDS[:4]], 1)
    exact, rounded = (reference.stages(1, x, AuxInputs(IDS[:4]), bf16=bf16) for bf16 in (False, True))
    for name, values in rounded.items():
        np.testing.assert_array_equal(values, values.astype(ml_dtypes.bfloat16).astype(np.float32))
        assert 25 < snr(exact[name], values) < 70, name


@pytest.mark.parametrize(("family", "count"), [("phi3", 4), ("granitemoe", 3), ("gemma4_e2b", 4)])
def test_activations_are_the_stages_that_the_matrices_read(made, monkeypatch, tmp_path, family, count):
    checkpoint, prompt = made(family)[0], "The tide came in."
    reference, ids = Reference(checkpoint), checkpoint.tokenizer().encode(prompt, special=True)
    s = reference.stages(3, reference.hidden([ids], 3)[0], AuxInputs(ids))
    monkeypatch.setattr(lazy_model, "CHUNK_TOKENS", 5)
    paths = write_activations(checkpoint, tmp_path, prompt, "3")
    expected = [s["attn_norm"], np.hstack(s["attn_out"]), s["mlp_norm"], s.get("mlp_product")][:count]
    for path, values in zip(paths, expected, strict=True):
        assert snr(values.ravel(), np.fromfile(path, "<f4", offset=16)) > 100


@pytest.mark.parametrize("family", ["gemma3", "gemma4_moe", "granitemoe"])
def test_seeded_weights_give_norms_and_scores_of_unit_size(made, family):
    reference = Reference(open_checkpoint(Source(config=made(family)[0].source.model)))
    s = reference.stages(1, reference.hidden([IDS], 1)[0])
    assert 0.8 < s["attn_norm"].std() < 1.2
    assert 0.3 < s["scores"].std() < 1.5


@pytest.mark.slow
def test_a_trained_mixture_equals_plain_transformers():
    checkpoint = open_checkpoint(GRANITE_MOE)
    ids = checkpoint.tokenizer().encode("The harbour froze in the winter of 1947, and for 63 days nobody went hungry.")
    found = Reference(checkpoint).logits(ids)
    assert snr(load_plain(GRANITE_MOE)(torch.tensor([ids])).logits[0].numpy(), found) > 100
