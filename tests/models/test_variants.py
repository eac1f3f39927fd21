"""However a checkpoint is stored, it is the model that `from_pretrained` makes of it."""

import json
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.families import FAMILIES, write_model
from tests.models.editing import IDS, edit_json, edit_tensors, read_all, snr, tensors_of
from tests.tiny import write_checkpoint

HEADS = ["tied", "untied", "trained", "copied", "head alone"]


def plain_logits(folder):
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([IDS])).logits[0].numpy()


def store_head(folder, head, rng):
    tensors = tensors_of(folder)
    (embedding,) = (
        name for name in tensors if re.search(r"(embed_tokens|embedding)\.weight", name) and len(tensors[name]) == 300
    )
    table = tensors[embedding]
    other = rng.normal(0, 0.3, table.shape).astype(table.dtype)
    stored = {"tied": None, "untied": other, "trained": other, "copied": table, "head alone": table}[head]
    changes = {name: None for name in tensors if "lm_head" in name} | {"lm_head.weight": stored}
    edit_tensors(folder, changes | ({embedding: None} if head == "head alone" else {}))
    tied = {"tie_word_embeddings": head != "untied"}
    inner = json.loads((folder / "config.json").read_text()).get("text_config")  # Qwen3.5's text class reads only this
    edit_json(folder / "config.json", **tied, **({"text_config": inner | tied} if inner else {}))


def rename(folder, change):
    tensors = tensors_of(folder)
    edit_tensors(folder, dict.fromkeys(tensors) | {change(name): values for name, values in tensors.items()})


def store_as_in_memory(folder):
    """Under the names and in the layout of the loaded model, and not those that it is published in."""
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, save_original_format=False)


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 80))])
def test_any_variant_is_what_from_pretrained_computes_and_every_tensor_counts(tmp_path, seed):
    rng, head = np.random.default_rng(seed), HEADS[seed % len(HEADS)]
    family, dtype = rng.choice(["llama", "qwen2", "qwen3", *FAMILIES]), rng.choice(["bfloat16", "float16", "float32"])
    (write_model if family in FAMILIES else write_checkpoint)(tmp_path, str(family), seed=seed, dtype=str(dtype))
    if rng.random() < 0.5:
        store_as_in_memory(tmp_path)
    store_head(tmp_path, head, rng)
    if head == "tied" and "multimodal" not in family:
        rename(tmp_path, lambda name: name.removeprefix("model."))
    before, expected = open_checkpoint(tmp_path), plain_logits(tmp_path)
    assert snr(expected, Reference(before).logits(IDS)) > 100
    fingerprint = before.fingerprint(before.places)

    tensors = tensors_of(tmp_path)
    changed = rng.choice(sorted(name for name in tensors if not re.search("vision|visual|projector", name)))
    edit_tensors(tmp_path, {str(changed): -tensors[changed]})
    after = open_checkpoint(tmp_path)
    assert snr(plain_logits(tmp_path), Reference(after).logits(IDS)) > 100
    assert after.fingerprint(after.places) != fingerprint


@pytest.mark.parametrize(("head", "same"), [("copied", True), ("head alone", True), ("trained", False)])
@pytest.mark.parametrize("family", ["spark", "qwen3"])
def test_a_stored_head_changes_the_hash_only_if_it_differs(tmp_path, family, head, same):
    def fingerprint():
        checkpoint = open_checkpoint(tmp_path)
        return checkpoint.fingerprint(checkpoint.places)

    write_checkpoint(tmp_path, family)
    tied = fingerprint()
    store_head(tmp_path, head, np.random.default_rng(1))
    assert (fingerprint() == tied) == same


def test_an_untied_model_with_no_head_is_refused(tmp_path):
    edit_json(write_checkpoint(tmp_path, "llama") / "config.json", tie_word_embeddings=False)
    with pytest.raises(SparkportError, match=r"lacks the tensor lm_head\.weight"):
        read_all(open_checkpoint(tmp_path))


def test_experts_are_the_same_in_every_layout_and_any_rows_can_be_read(tmp_path):
    def read():
        checkpoint = open_checkpoint(tmp_path)
        weights = read_all(checkpoint)
        for name in ("layer0.expert_up.weight", "layer0.expert_down.weight"):
            np.testing.assert_array_equal(checkpoint.transposed(name, slice(21, 139)), weights[name][21:139].T)
        return weights, checkpoint.fingerprint(checkpoint.places)

    separate = tensors_of(write_model(tmp_path, "qwen3_moe"))
    expected = read()
    ups = [separate[f"model.layers.0.mlp.experts.{expert}.up_proj.weight"] for expert in range(6)]
    np.testing.assert_array_equal(expected[0]["layer0.expert_up.weight"], np.vstack(ups))
    stacks = {
        name.replace("experts.0", "switch_mlp"): np.stack([separate[name.replace("s.0.", f"s.{e}.")] for e in range(6)])
        for name in separate
        if re.match(r"model.layers.1.mlp.experts.0.", name)
    }
    store_as_in_memory(tmp_path)
    np.testing.assert_equal(read(), expected)
    edit_tensors(
        tmp_path, stacks | {f"model.layers.1.mlp.experts.{name}": None for name in ("gate_up_proj", "down_proj")}
    )
    np.testing.assert_equal(read(), expected)


def test_a_missing_expert_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.4.up_proj.weight"
    edit_tensors(write_model(tmp_path, "qwen3_moe"), {name: None})
    with pytest.raises(SparkportError, match=f"lacks the tensor {name}"):
        read_all(open_checkpoint(tmp_path))


def test_k_and_v_weights_are_dropped_only_where_transformers_drops_them(tmp_path):
    k_proj = "model.layers.{}.self_attn.k_proj.weight"
    edit_tensors(write_model(tmp_path, "gemma4_e2b"), {k_proj.format(4): np.ones((32, 64), np.float32)})
    assert snr(plain_logits(tmp_path), Reference(open_checkpoint(tmp_path)).logits(IDS)) > 100
    edit_json(tmp_path / "config.json", attention_k_eq_v=True)
    with pytest.raises(SparkportError, match=r"layers\.2\.self_attn\.v_proj\.weight, that its config does not"):
        read_all(open_checkpoint(tmp_path))


def test_the_spec_needs_no_weights(tmp_path):
    spec = open_checkpoint(write_checkpoint(tmp_path, "qwen3")).spec
    (tmp_path / "model.safetensors").unlink()
    assert open_checkpoint(tmp_path).spec == spec
