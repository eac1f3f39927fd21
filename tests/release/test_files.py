"""Every file that release 0.1.0 or 0.2.0 wrote still opens, and means the same."""

from pathlib import Path

import numpy as np
import pytest

import sparkport
from tests.release.surface import SIZES, json_keys, read_json

RECIPES = ["fp32", "fp16", "w8a16", "w4a16"]

# Against the stored logits. Another CPU adds in another order, which can move a code; an 8-bit cache has wide codes.
# A rotary base that is off by a fifth gives about 36 dB.
SAME_DB = {"fp32": 90, "fp16": 48, "w8a16": 55, "w4a16": 38}
# Against the fp32 model.
FAITHFUL_DB = {"fp32": 90, "fp16": 45, "w8a16": 28, "w4a16": 10}


def snr_db(expected, actual):
    """Of the worst position."""
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return -20 * np.log10(np.maximum(errors.max(), 1e-10))


def stored_logits(name):
    with np.load("logits.npz") as stored:
        return stored["tokens"].tolist(), stored[name]


def checks(validation):
    return {check["name"]: check["passed"] for check in validation["checks"]}


@pytest.mark.parametrize("graphs", ["prefill", "decode"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_bundle_gives_the_stored_logits(frozen, recipe, graphs):
    tokens, expected = stored_logits(f"{recipe}_{graphs}")
    with sparkport.load(recipe) as model:
        assert snr_db(expected, model.logits(tokens, prefill=graphs == "prefill")) > SAME_DB[recipe]


def test_the_draft_graphs_give_the_same_answer(run):
    line = "generate fp32 --raw --prompt abababababab --max-tokens 16"
    guessed, plain = run(f"{line} --speculate").json, run(f"{line} --no-speculate").json
    assert guessed["tokens"] == plain["tokens"]
    assert guessed["tokens_per_pass"] > 1


def test_a_compiled_bundle_runs_on_the_emulator(frozen, emulator):
    tokens, expected = stored_logits("w8a16_prefill")
    with sparkport.load("compiled", backend="qnn") as model:
        assert snr_db(expected, model.logits(tokens)) > 35


@pytest.mark.parametrize("bundle", [*RECIPES, "compiled", "layer"])
def test_a_bundle_matches_its_source(run, bundle):
    floor = FAITHFUL_DB[read_json(f"{bundle}/manifest.json")["settings"]["recipe"]]
    result = run(f"verify --bundle {bundle} --model source --min-snr {floor}")
    assert result.status == 0, result.err


@pytest.mark.parametrize("change", ["weight", "config"])
def test_a_changed_source_is_refused(run, change):
    if change == "weight":
        file = Path("source/model.safetensors")
        content = file.read_bytes()
        file.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
    else:
        file = Path("source/config.json")
        file.write_text(file.read_text().replace("1e-06", "1e-05"))
    for bundle in RECIPES:
        assert run(f"verify --bundle {bundle} --model source").refused("not the model")


def test_the_capture_calibrates_the_exported_layer(run):
    assert run("calibrate layer --acts acts.npz --out new").json["slices"][0]["snr_db"] > 20
    assert run("verify --bundle new --model source --min-snr 20").status == 0


@pytest.mark.parametrize("release", ["v1"])  # both releases have the same file
def test_the_recipe_builds(run):
    built = run(f"build --model source --recipe recipe.toml {SIZES} --out new").json
    assert (built["recipe"], built["kv_bits"]) == ("w4a16", 16)
    methods = set(built["methods"])
    assert {"rotate", "first_token", "balance_keys"} <= methods and built["pad_rows"] and "mix_product" not in methods
    slices = read_json("new/manifest.json")["slices"]
    bits = {name: weight["bits"] for part in slices for name, weight in part["quantised_weights"].items()}
    assert {count for name, count in bits.items() if "down_proj" in name} == {8}
    assert {count for name, count in bits.items() if "up_proj" in name} == {4}


@pytest.mark.parametrize("reference", ["eval.reference", "gate.reference"])
def test_a_saved_reference_gives_the_stored_scores(run, reference):
    stored, scores = read_json("eval.json"), run(f"eval w8a16 --reference {reference}").json
    assert scores["reference_ppl"] == pytest.approx(stored["reference_ppl"], rel=1e-4)
    assert scores["snr_db"] == pytest.approx(stored["snr_db"], abs=0.5)


def test_saved_references_verify(run):
    stored, parity = read_json("export_parity.json"), run("verify w8a16 --reference verify.reference").json
    assert parity["ref_top1"] == stored["ref_top1"]
    assert parity["logits_snr_db"] == pytest.approx(stored["logits_snr_db"], abs=1)
    assert json_keys(stored) <= json_keys(read_json("export_parity.json"))
    assert run("verify fp32 --reference eval.reference --min-snr 90").status == 0


def test_a_saved_reference_scores_a_new_bundle_of_the_same_source(run):
    assert run(f"build --model source --recipe fp32 {SIZES} --out new").status == 0
    assert run("eval new --reference eval.reference --min-snr 90").status == 0


def test_a_saved_reference_gates(run):
    stored = read_json("w8a16/validation.json")
    gated = run("gate w8a16 --cases cases.json --reference gate.reference --no-emulator").json
    assert gated["bundle_sha256"] == stored["bundle_sha256"]
    passed = checks(gated)
    assert all(passed[name] for name in ("files", "quantised_weights", "source_tensors", "probe", "reload"))
    assert gated["cases"][0]["reference_output"] == stored["cases"][0]["reference_output"]
    assert gated["evaluation"]["snr_db"] == pytest.approx(stored["evaluation"]["snr_db"], abs=0.5)


@pytest.mark.parametrize("release", ["v1"])
def test_a_bundle_of_4_bits_keeps_its_limits_and_a_new_one_has_tighter_ones(run):
    assert run(f"build --model source --recipe w4a16 --quick {SIZES} --out new").status == 0
    old, new = (
        run(f"gate {bundle} --cases cases.json --reference gate.reference --no-emulator").json
        for bundle in ("w4a16", "new")
    )
    assert old["limits"] == {"max_kl": 0.2, "min_top1": 0.72}
    assert new["limits"]["max_kl"] < 0.2 and new["limits"]["min_top1"] > 0.72


def test_the_report_reads_the_validation_bisection_and_estimate(run):
    said = run("report w8a16 --bisection bisection.json --out report.html").json
    assert said["verdict"] not in ("Not gated", "Damaged")
    page = Path("report.html").read_text(encoding="utf-8")
    assert read_json("w8a16/validation.json")["cases"][0]["name"] in page
    assert f"{read_json('w8a16/estimate.json')['decode']['cycles']:,}" in page
    assert "down_proj" in page


def test_stored_hashes_compare(run):
    same = run("diff-hashes hashes.json hashes.json")
    assert (same.status, same.json["differing"]) == (0, 0)
    assert same.json["compared"] == sum(map(len, read_json("hashes.json")["stages"].values()))
    assert run("diff-hashes hashes.json other-hashes.json").status == 1


def test_stored_hashes_compare_with_new_ones(run):
    assert run("stages w8a16 --tokens 10 --hashes new.json").status == 0
    stored, new = read_json("hashes.json"), read_json("new.json")
    assert stored["stages"].keys() <= new["stages"].keys()
    # Only the stages are held equal: their bits depend on the CPU.
    assert run("diff-hashes hashes.json new.json").json["compared"] == sum(map(len, stored["stages"].values()))


def test_examples_list_the_stored_calls(run):
    assert run("examples w8a16 --prompt Hi --out new").status == 0
    stored, new = read_json("examples.json"), read_json("new/examples.json")
    assert json_keys(stored) <= json_keys(new)
    assert [call["graph"] for call in new["calls"]] == [call["graph"] for call in stored["calls"]]
