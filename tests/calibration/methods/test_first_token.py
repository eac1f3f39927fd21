"""The huge activations of a sequence's first tokens go through the quantised graphs, and spoil no other token."""

from functools import cache

import numpy as np
import pytest

import sparkport
from sparkport import api
from sparkport.validate.metrics import divergence, snr_db
from tests.export.test_families import plain_logits
from tests.families import write_model
from tests.outliers import plant_growing_rows, plant_outliers
from tests.packages import forced

TEXT = np.random.default_rng(0).integers(5, 290, 23).tolist()
PROMPTS = [[0, *TEXT], [0, 0, *TEXT], TEXT]
SHAPE = {"context": 32, "chunk": 32, "draft": 0, "calibration_tokens": 2048}
THREE_LAYERS = {"num_hidden_layers": 3}
MODELS = {
    "growing": ("mistral", plant_growing_rows, THREE_LAYERS),
    "growing with norms after a branch": ("gemma3", plant_growing_rows, {}),
    "growing in experts": (
        "qwen3_moe",
        plant_growing_rows,
        THREE_LAYERS | {"num_experts": 10, "num_experts_per_tok": 10},
    ),
    "outliers": ("mistral", plant_outliers, THREE_LAYERS),
    "outliers with norms after a branch": ("gemma3", plant_outliers, {}),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def built(name, without=None):
        (family, plant, sizes), folder = MODELS[name], tmp_path_factory.mktemp("huge")
        source = plant(write_model(folder / "model", family, dtype="float32", **sizes))
        bundle = api.build(model=source, without=without, out=folder / "bundle", **SHAPE).bundle
        return bundle, [plain_logits(source, prompt) for prompt in PROMPTS]

    return built


def worst_kl(bundle, expected):
    with sparkport.load(bundle) as model:
        found = [model.logits(prompt) for prompt in PROMPTS]
    return max(np.mean(list(map(divergence, *pair))) for pair in zip(expected, found, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_every_prompt_stays_close_to_transformers(built, name):
    assert worst_kl(*built(name)) < 0.002


def test_without_the_method_a_huge_row_spoils_the_others(built):
    assert worst_kl(*built("outliers", "first_token")) > 10 * worst_kl(*built("outliers"))


@pytest.mark.parametrize("name", ["growing", "outliers with norms after a branch"])
def test_the_npu_agrees_on_huge_rows_and_on_the_others(built, emulator, name):
    bundle, _ = built(name)
    with sparkport.load(bundle) as cpu, sparkport.load(bundle, "qnn") as npu:
        assert min(map(snr_db, cpu.logits(PROMPTS[1]), npu.logits(PROMPTS[1]))) >= 30


def test_a_package_refuses_no_prompt(built, tmp_path):
    bundle, expected = built("growing")
    api.package(bundle, cpu=True, out=tmp_path / "package")
    for prompt, exact in zip(PROMPTS, expected, strict=True):
        found = forced(tmp_path / "package", prompt, [(0, 1)])
        assert np.mean([divergence(exact[at], logits) for at, logits in found.items()]) < 0.002


def test_a_huge_row_hides_no_fault_in_the_others(built):
    assert api.bisect(built("growing")[0], tokens=16).fault is None
    assert api.bisect(built("outliers", "first_token")[0], tokens=16).first_bad_stage == "embedding"
