import json

import numpy as np
import pytest

from sparkport.validate.metrics import snr_db
from tests.tiny import write_checkpoint


def test_snr_is_the_ratio_of_the_norms():
    assert snr_db(np.array([3.0, 4.0]), np.array([3.0, 4.05])) == pytest.approx(40)
    assert np.isnan(snr_db(np.ones(2), np.array([1, np.inf])))


def test_the_report_has_its_keys_and_its_default_place(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = cli("verify", "--model", checkpoint, "--context", 20, "--json")
    report = json.loads((tmp_path / "export_parity.json").read_text())
    assert report == run.json and [path.name for path in tmp_path.iterdir()] == ["export_parity.json"]
    assert (report["context"], report["cache_layout"], report["gelu_mode"], report["where"]) == (
        20,
        "auto",
        "exact",
        "cpu",
    )
    assert report["ref_top1"] == report["export_top1"] and report["top1_agree"] and 0 < report["max_abs_diff"] < 1e-3
    entry = 2 * 2 * 32 * 2
    assert report["kv_bytes"] == {"hybrid": (3 * 7 + 20) * entry, "uniform": 80 * entry, "saved": 39 * entry}


@pytest.mark.parametrize("flags", [("0:1",), ("1:3",), ("2:4",), ("2:4", "--no-lm-head"), ("0:2", "--lm-head")])
def test_a_slice_is_scored_on_logits(cli, checkpoint, tmp_path, flags):
    common = "--model", checkpoint, "--context", 12, "--out", tmp_path / "p", "--json", "--layers", *flags
    assert cli("verify", *common).json["logits_snr_db"] >= 90
    assert cli("verify", *common, "--gelu", "sigmoid").json["logits_snr_db"] < 70


def test_only_a_threshold_that_was_asked_for_fails(cli, w4_bundle, tmp_path):
    assert cli("verify", "--bundle", w4_bundle, "--out", tmp_path / "p").status == 0
    assert cli("verify", "--bundle", w4_bundle, "--out", tmp_path / "p", "--min-snr", 60).status == 1


def test_another_model_or_context_is_refused(cli, w8_bundle, tmp_path):
    other = write_checkpoint(tmp_path / "other", seed=1)
    assert cli("verify", w8_bundle, "--model", other, "--out", tmp_path / "p").refused("hashes differ")
    assert cli("eval", w8_bundle, "--model", other).refused("hashes differ")
    assert cli("verify", w8_bundle, "--context", 12, "--out", tmp_path / "p").refused("--context 48, not 12")
    assert cli("verify", w8_bundle, "--out", tmp_path).refused("is a folder")
    assert cli("verify", w8_bundle, "--out", w8_bundle / "manifest.json").refused("file of the bundle")
    assert cli("verify", other, "--bundle", w8_bundle).refused("Two bundles", other)
    assert cli("verify", w8_bundle, "--no-lm-head", "--out", tmp_path / "p").refused("has a head")
