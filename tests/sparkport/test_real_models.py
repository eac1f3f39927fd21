"""The main job on trained models."""

import numpy as np
import pytest

import sparkport
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.metrics import snr_db
from tests.tiny import SHARED, SMOL, needs_shared

SPARK_TINY = SHARED / "models" / "spark-tiny"
CHATS = {
    "Calculate 17 * 23. Give only the answer.": "391",
    "Solve x: 3*x + 7 = 31. Give only the answer.": "8",
    "What is the capital of France?": "Paris",
}


@pytest.fixture
def snr(cli, tmp_path):
    return lambda *flags: cli("verify", *flags, "--out", tmp_path / "parity.json", "--json").json["logits_snr_db"]


def test_smollm2_is_exported_calibrated_and_run_on_the_emulator(make, snr, emulator):
    floats = make("export", "--model", SMOL, "--context", 64)
    assert snr(floats) >= 90
    assert snr(make("calibrate", floats, "--calibration-tokens", 512), "--backend", "qnn") >= 20


@pytest.mark.slow
def test_a_word_that_draws_huge_activations_after_bos_does_not_set_the_ranges(make, tmp_path):
    (text := tmp_path / "text.txt").write_text(" Mayor" + " Ann Lee opened the new bridge on Monday ." * 8)
    bundle = Bundle(make("build", "--model", SMOL, "--layers", "11:12", "--text", text, "--calibration-tokens", 64))
    assert bundle.manifest.slices[0].encodings["layer11.hidden"].range[1] < 400


@needs_shared
def test_spark_tiny_gives_the_vendors_logits(make):
    expected = np.load(SHARED / "models/spark-tiny-expected/logits.npz")
    model = sparkport.load(make("build", "--model", SPARK_TINY, "--recipe", "fp32", "--context", 160, "--chunk", 50))
    assert snr_db(expected["logits"], model.logits(expected["token_ids"])) >= 90


@needs_shared
def test_spark_tiny_answers_its_chats_on_the_emulator(make, snr, emulator):
    bundle = make(
        "build", "--model", SPARK_TINY, "--context", 128, "--chunk", 32, "--draft", 0, "--calibration-tokens", 2048
    )
    assert snr(bundle, "--backend", "qnn") >= 30
    with sparkport.load(bundle, "qnn") as model:
        for question, answer in CHATS.items():
            assert "".join(model.generate(question)).split("</think>")[1].strip() == answer
            assert (model.last.finish, model.last.where) == ("stop", "emulated")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ring", "roll", "auto"])
@pytest.mark.parametrize(
    ("model", "context"), [*(pytest.param(SPARK_TINY, n, marks=needs_shared) for n in (16, 31, 32, 100)), (SMOL, 200)]
)
def test_float_export_reaches_90_db(snr, model, context, layout):
    found = snr("--model", model, "--context", context, "--cache-layout", layout)
    print(f"{found:.1f} dB")
    assert found >= 90
