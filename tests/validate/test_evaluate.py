import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import log_softmax

import sparkport
from sparkport.calibration.data.corpus import BUILT_IN
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.validate.parity import HELD_OUT_TEXTS
from tests.conftest import SMALL
from tests.tiny import write_checkpoint

TEXT = HELD_OUT_TEXTS / "english.txt"


def test_the_figures_follow_their_definitions(cli, w4_bundle, checkpoint):
    result = cli("eval", w4_bundle, "--text", TEXT, "--windows", 3, "--window-tokens", 20, "--json").json
    source, model = open_checkpoint(str(checkpoint)), sparkport.load(w4_bundle)
    windows = np.c_[[0] * 3, np.reshape(source.tokenizer().encode(TEXT.read_text("utf-8"))[:57], (3, 19))]
    exact, found = (
        np.stack([run(window.tolist())[1:] for window in windows]) for run in (Reference(source).logits, model.logits)
    )
    p, q = log_softmax(exact.astype(float), -1), log_softmax(found.astype(float), -1)
    kl = (np.exp(p) * (p - q)).sum(-1)
    expected = {
        "tokens": 57,
        "kl": kl.mean(),
        "kl_stderr": kl.mean(1).std(ddof=1) / np.sqrt(3),
        "kl_p99": np.percentile(kl, 99),
        "top1": (exact.argmax(-1) == found.argmax(-1)).mean(),
        "ppl_ratio": np.exp(np.take_along_axis((p - q)[:, :-1], windows[:, 2:, None], -1).mean()),
        "snr_db": 20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(found - exact)),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_thresholds_and_limits(cli, w4_bundle, fp32_bundle):
    assert cli("eval", fp32_bundle, "--max-kl", 1e-9, "--min-snr", 90).status == 0
    assert cli("eval", w4_bundle, "--max-kl", 1e-9).status == 1
    assert cli("eval", w4_bundle, "--window-tokens", 49).refused("49 tokens", "48")


def test_the_calibration_text_brings_a_warning(cli, w8_bundle):
    assert "calibration text" in cli("eval", w8_bundle, "--text", BUILT_IN / "english.txt", "--windows", 1).err
    assert "calibration text" not in cli("eval", w8_bundle).err


def test_reference_logits_are_cached_by_model_and_text(cli, make, tmp_path):
    results = []
    for seed in (5, 6):
        folder = write_checkpoint(tmp_path / "model", seed=seed)
        bundle = make("build", "--model", folder, "--recipe", "fp32", *SMALL)
        results.append(cli("eval", bundle, "--json").json)
        shutil.rmtree(folder)
        assert cli("eval", bundle, "--json").json == results[-1] and results[-1]["snr_db"] > 90
    assert cli("eval", bundle, "--text", TEXT).refused("--model")


def test_a_saved_reference_needs_no_torch(cli, make, w8_bundle, tmp_path):
    evaluated = cli("eval", w8_bundle, "--save-reference", tmp_path / "e.ref", "--json").json
    verified = cli("verify", w8_bundle, "--save-reference", tmp_path / "v.ref", "--out", tmp_path / "p", "--json").json
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None); from sparkport.__main__ import main; main()"
    )
    for command, file, expected in (("eval", "e.ref", evaluated), ("verify", "v.ref", verified)):
        arguments = [sys.executable, "-c", program, command, w8_bundle, "--reference", file, "--json"]
        done = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path)
        assert json.loads(done.stdout) == expected, done.stderr
    crossed = cli("verify", w8_bundle, "--reference", tmp_path / "e.ref", "--out", tmp_path / "p", "--json").json
    assert crossed["cache_from"] == "bundle" and crossed["logits_snr_db"] > 25

    other = make("build", "--model", write_checkpoint(tmp_path / "other", seed=1), "--recipe", "fp32", *SMALL)
    assert cli("eval", other, "--reference", tmp_path / "e.ref").refused("another model")
    assert cli("eval", w8_bundle, "--reference", tmp_path / "p").refused("not a whole sparkport reference")
