import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file
from scipy.special import log_softmax
from tokenizers import Tokenizer, processors

from sparkport.calibration.data.corpus import BUILT_IN
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.session import Session
from sparkport.validate import evaluate
from sparkport.validate.held_out import HELD_OUT_TEXTS, hold_out
from tests.conftest import SMALL
from tests.tiny import BOS, write_checkpoint
from tests.validate.faults import copy, edit_graphs, edit_tokenizer, garble

TEXT = HELD_OUT_TEXTS / "english.txt"


@pytest.mark.parametrize(("graph", "position"), [("prefill", 0), ("decode", 28)])
def test_the_figures_follow_their_definitions(cli, w4_bundle, checkpoint, graph, position):
    flags = "--windows", 3, "--window-tokens", 20, "--graph", graph, "--position", position
    result = cli("eval", w4_bundle, "--text", TEXT, *flags, "--json").json
    tokens = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXT.read_text("utf-8"))["input_ids"]
    windows = np.array([tokens[at : at + position + 20] for at in (0, 20, 40)])
    bundle, reference = Bundle(w4_bundle), Reference(open_checkpoint(checkpoint))
    session = Session(bundle, CpuBackend().engine(bundle))

    def as_an_app_runs(window):
        session.rewind(0)
        if position:
            session.extend(window[:position])
        return session.extend(window[position:], "all", prefill=graph == "prefill")

    exact = np.stack([reference.logits(window)[position:] for window in windows.tolist()])
    found = np.stack([as_an_app_runs(window) for window in windows.tolist()])
    p, q = log_softmax(exact.astype(float), -1), log_softmax(found.astype(float), -1)
    kl = (np.exp(p) * (p - q)).sum(-1)
    expected = {
        "tokens": 60,
        "kl": kl.mean(),
        "kl_stderr": kl.mean(1).std(ddof=1) / np.sqrt(3),
        "kl_p99": np.percentile(kl, 99),
        "top1": (exact.argmax(-1) == found.argmax(-1)).mean(),
        "ppl_ratio": np.exp(np.take_along_axis((p - q)[:, :-1], windows[:, position + 1 :, None], -1).mean()),
        "snr_db": 20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(found - exact)),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert result["window_kl"] == pytest.approx(kl.mean(1), rel=0.02) and result["graph"] == graph
    assert sum(band["tokens"] for band in result["by_position"]) == 60
    for band in result["by_position"]:
        assert band["kl"] == pytest.approx(
            kl[:, band["first"] - position : band["last"] + 1 - position].mean(), rel=0.05
        )


def test_windows_open_as_the_tokenizer_opens_a_text(w8_bundle, tmp_path):
    def add_bos(data):
        tokenizer = Tokenizer.from_str(json.dumps(data))
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
        data.update(json.loads(tokenizer.to_str()))

    (tmp_path / "chat.txt").write_text(f"{BOS}abcdefgh")
    bundle = Bundle(edit_tokenizer(copy(w8_bundle, tmp_path), add_bos))
    text = bundle.tokenizer.encode(TEXT.read_text("utf-8"))
    held_out = hold_out(bundle, [TEXT], 2, 5)
    assert (held_out.windows, held_out.unscored) == ([[0, *text[:4]], [0, *text[4:8]]], 1)
    assert hold_out(bundle, [tmp_path / "chat.txt"], 1, 4).windows == [[0, *bundle.tokenizer.encode("abc")]]
    assert hold_out(Bundle(w8_bundle), [TEXT], 2, 5).windows == [text[:5], text[5:10]]


def test_a_fault_in_decode_shows_at_its_positions(cli, w8_bundle, tmp_path):
    bundle = edit_graphs(copy(w8_bundle, tmp_path), garble("x", 36, 47), ["decode"])
    run = cli("eval", bundle, "--windows", 1, "--graph", "decode", "--max-kl", 0.01, "--json")
    assert [band["first"] for band in run.json["by_position"] if band["kl"] > 0.1] == [36, 42] and run.status == 1
    assert run.json["kl_stderr"] is None
    healthy = cli("eval", bundle, "--windows", 1, "--max-kl", 0.01)
    assert healthy.status == 0 and "on cpu: 1 window of 48" in healthy.out and "±" not in healthy.out


def test_many_logits_are_not_stored_and_give_the_same(cli, w8_bundle, tmp_path, monkeypatch):
    flags = "--windows", 3, "--position", 5, "--json"
    stored = cli("eval", w8_bundle, *flags).json
    monkeypatch.setattr(evaluate, "CACHED_LOGITS_BYTES", 0)
    streamed = cli("eval", w8_bundle, *flags, "--save-reference", tmp_path / "saved").json
    again = cli("eval", w8_bundle, "--reference", tmp_path / "saved", "--json").json
    assert stored["window_kl"] == pytest.approx(streamed["window_kl"], rel=1e-3)
    assert stored["window_kl"] == pytest.approx(again["window_kl"], rel=1e-3)
    assert load_file(tmp_path / "saved")["logits.2"].shape == (43, 300)


def test_thresholds_and_limits(cli, w4_bundle, fp32_bundle):
    assert cli("eval", fp32_bundle, "--max-kl", 1e-9, "--min-snr", 90).status == 0
    assert cli("eval", w4_bundle, "--max-kl", 1e-9).status == 1
    assert cli("eval", w4_bundle, "--window-tokens", 49).refused("49 tokens", "48")
    assert cli("eval", w4_bundle, "--position", 40, "--window-tokens", 9).refused("position 40", "49 tokens")
    assert cli("eval", w4_bundle, "--graph", "head").refused("decode, draft, prefill")
    assert cli("eval", w4_bundle, "--save-reference", w4_bundle / "embedding.bin").refused("file of the bundle")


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
