"""The fp32 model follows a mixture's near ties, and nothing else."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from sparkport import api
from sparkport.models.modeling.routing import Steered
from sparkport.runtime.bundle.bundle import Bundle
from tests.families import write_model
from tests.validate.faults import edit_graphs, ignore_tree, reseal

slow = partial(pytest.param, marks=pytest.mark.slow)
KINDS = ["sliding_attention", "full_attention"]
SHAPE = {"context": 64, "chunk": 32, "draft": 4, "quick": True, "calibration_tokens": 1024}


def swapped_experts(block):
    for matrix in (block.experts.gate_up_proj, block.experts.down_proj):
        matrix[[0, 1]] = matrix[[1, 0]]


def scaled_router(block):
    block.router.weight *= 1.25


def swapped_router_rows(block):
    block.router.weight[[0, 1]] = block.router.weight[[1, 0]]


def favoured_expert(block):
    block.router.weight[3] *= 1.3


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "cases").write_text(json.dumps({"prompt": "Hi", "expect": "Paris", "max_tokens": 1}))
    return partial(api.gate, cases=tmp_path / "cases", emulator=False)


def failed(result):
    """A random model answers no case."""
    return {check.name for check in result.checks if not check.passed} - {"chat"}


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("granitemoe", "w8a16"), slow("qwen3_moe", "w8a16"), slow("gemma4_moe", "w8a16"), slow("gemma4_moe", "w4a16")],
)
def test_a_sound_mixture_passes_with_its_near_ties_followed(gate, tmp_path, family, recipe):
    source = write_model(
        tmp_path / "model", family, num_hidden_layers=2, **{"layer_types": KINDS} if "gemma" in family else {}
    )
    result = gate(api.build(model=source, recipe=recipe, out=tmp_path / "bundle", **SHAPE).bundle)
    held_out = result.routing[0]
    assert not failed(result), result.checks
    assert 0 < held_out.followed < held_out.choices / 5 and result.evaluation.kl < held_out.kl_without_following
    assert [row.run for row in result.routing[1:]] == ["prefill", "decode", "draft"]


@pytest.mark.parametrize(
    ("plant", "says"),
    [
        (swapped_experts, "the experts of layer 0 are"),
        slow(scaled_router, "a router's logits are off"),
        slow(swapped_router_rows, "a router's logits are off"),
        slow(favoured_expert, "a router's logits are off"),
    ],
)
def test_a_planted_fault_in_a_mixture_fails(gate, tmp_path, plant, says):
    model = partial(write_model, family="granitemoe", num_hidden_layers=2)
    sound = api.build(model=model(tmp_path / "sound"), recipe="fp32", out=tmp_path / "a", context=8).bundle
    broken = model(tmp_path / "broken", edit=lambda model: plant(model.model.layers[0].block_sparse_moe))
    bundle = api.build(model=broken, out=tmp_path / "b", **SHAPE).bundle
    result = gate(reseal(bundle, source=Bundle(sound).manifest.source), windows=2)
    assert "routing" in failed(result) and any(says in check.detail for check in result.checks), result.checks


@pytest.mark.slow
def test_a_mixture_whose_draft_graph_ignores_the_tree_fails(gate, tmp_path):
    source = write_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=2)
    bundle = api.build(model=source, out=tmp_path / "bundle", **SHAPE | {"draft": 16}).bundle
    result = gate(edit_graphs(bundle, ignore_tree, ["draft"]), windows=2)
    assert any("draft is wrong on a tree" in check.detail for check in result.checks), result.checks


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "gemma4_moe"])
def test_a_steered_router_is_shown_its_logits_and_obeys(tmp_path, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(write_model(tmp_path, family), dtype=torch.float32)
    router = next(module for module in model.modules() if type(module).__name__.endswith("Router"))
    x, seen = torch.randn(5, 64), []

    def worst(logits, own):
        seen.append(logits)
        return np.argsort(logits)[:, : own.shape[1]].copy()

    with torch.no_grad():
        scores = router(x)[0]
        with Steered(worst):
            _, weights, chosen = router(x)
    shares = scores if family == "gemma4_moe" else scores.softmax(-1)
    np.testing.assert_allclose(torch.from_numpy(seen[0]).softmax(-1), shares, atol=1e-6)
    assert chosen[:, 0].tolist() == scores.argmin(-1).tolist() and weights.shape == chosen.shape
