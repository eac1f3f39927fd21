"""Released bundles with a stored first token keep their results and can be packaged, and released packages run."""

from pathlib import Path

import numpy as np
import pytest

import sparkport
from tests.release.surface import genai_loop, read_json
from tests.release.test_files import SAME_DB, checks, snr_db, stored_logits

only_v2 = pytest.mark.parametrize("release", ["v2"])


@pytest.fixture
def stored(frozen):
    with np.load("openings.npz") as results:
        return dict(results)


@only_v2
@pytest.mark.parametrize("bundle", ["w8a16", "w4a16", "outliers-w8a16", "outliers-w4a16"])
def test_a_bundle_gives_the_stored_logits_however_the_prompt_opens(stored, bundle):
    with sparkport.load(bundle) as model:
        for opening in ("stored", "other", "twice"):
            assert snr_db(stored[f"{bundle}_{opening}"], model.logits(stored[opening])) > SAME_DB[bundle[-5:]], opening


@only_v2
def test_a_stored_draft_table_guesses(run):
    line = "generate outliers-w8a16 --prompt Hi --max-tokens 16"
    guessed, plain = run(f"{line} --speculate").json, run(f"{line} --no-speculate").json
    assert guessed["tokens"] == plain["tokens"]
    Path("outliers-w8a16/draft_table.safetensors").write_bytes(b"")
    assert run(f"{line} --speculate").refused("draft_table")


@pytest.mark.parametrize("recipe", ["w8a16", "w4a16"])
def test_a_quantised_bundle_can_be_packaged(run, recipe):
    assert run(f"package {recipe} --cpu --out new").err.count("Build it again") == 1
    assert not list(Path("new").glob("*client*")) and run("generate new --prompt Hi").refused("no client")
    tokens, expected = stored_logits(f"{recipe}_prefill")
    logits = np.concatenate([genai_loop("new", tokens[:count], 1)[1] for count in (1, 2, 9, len(tokens))])
    assert snr_db(expected[[0, 1, 8, -1]], logits) > SAME_DB[recipe]


@only_v2
def test_packaging_again_gives_the_released_packages_tokens(run, stored):
    assert run("package outliers-w8a16 --cpu --out new").status == 0
    prompt, _ = stored_logits("fp32_prefill")
    for package in ("package", "new"):
        tokens, logits = genai_loop(package, prompt, 8)
        assert tokens == stored["package_tokens"].tolist()
        assert snr_db(stored["package_logits"], logits) > SAME_DB["w8a16"]


@only_v2
def test_a_released_package_passes_the_checks_that_it_passed(run):
    before = checks(read_json("package/validation.json"))
    assert run("info package").status == 0
    now = checks(run("gate package --source outliers-w8a16").json)
    assert before["logits"] and all(now[name] for name in before if before[name])


@only_v2
def test_a_bundle_cut_down_to_a_chip_runs_and_refuses_another_first_token(stored, emulator):
    with sparkport.load("cut", backend="qnn") as model:
        assert snr_db(stored["cut_stored"], model.logits(stored["stored"])) > 35
        with pytest.raises(sparkport.SparkportError, match="must start with token 0"):
            model.logits(stored["other"])
