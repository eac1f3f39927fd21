"""On a model with outliers, leaving out any one method must raise the KL."""

from functools import cache

import numpy as np
import pytest

from sparkport import api
from sparkport.calibration.data.corpus import BUILT_IN
from sparkport.calibration.recipe import METHODS
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.validate.compare.paired import paired
from sparkport.validate.metrics import score_tokens
from tests.outliers import plant_outliers
from tests.tiny import write_checkpoint

# A tiny matrix's scales alone take it past 4.5 bits, which leaves no room to raise any, and a tiny stream
# is one group of channels.
AT_ANY_SIZE = [method for method in METHODS if method not in ("raise_bits", "sort_channels")]
WINDOWS, TOKENS = 48, 64
TEXT = (BUILT_IN / "english.txt").read_text("utf-8")


def ablation(folder, model):
    """A function from the method that is left out, or None, to each window's KL from transformers."""
    (folder / "text.txt").write_text(TEXT[: len(TEXT) // 2], "utf-8")
    shape = {"context": TOKENS, "chunk": TOKENS, "draft": 0, "calibration_tokens": 2048, "text": folder / "text.txt"}

    @cache
    def build(without):
        out = folder / f"without-{without}"
        return Bundle(api.build(model=model, recipe="w4a16", with_=METHODS, without=without, out=out, **shape).bundle)

    held_out = build(None).tokenizer.encode(TEXT[len(TEXT) // 2 :])[: WINDOWS * (TOKENS - 1)]
    windows = [[0, *window] for window in np.reshape(held_out, (WINDOWS, -1)).tolist()]
    reference = Reference(open_checkpoint(str(model)))
    exact = [reference.head(hidden) for hidden in reference.hidden(windows)]

    @cache
    def window_kl(without):
        found = forced_logits(build(without), CpuBackend(), windows)
        return [score_tokens(a[1:], b[1:], []).kl.mean() for a, b in zip(exact, found, strict=True)]

    return window_kl


@pytest.fixture(scope="module")
def window_kl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outliers")
    return ablation(folder, plant_outliers(write_checkpoint(folder / "model", "llama", num_hidden_layers=1)))


@pytest.mark.parametrize("method", AT_ANY_SIZE)
def test_each_method_lowers_the_kl_by_a_third(window_kl, method):
    assert paired(window_kl(method), window_kl(None)).worse
    assert np.mean(window_kl(None)) < 2 / 3 * np.mean(window_kl(method))


def test_raising_bits_helps_where_there_is_room(window_kl, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkport.calibration.methods.raise_bits._MOST_BITS", 7)
    roomy = ablation(tmp_path, plant_outliers(write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1)))
    assert paired(window_kl(None), roomy(None)).worse


def test_no_part_of_a_method_is_broken(window_kl):
    """A method with two scales or two rotations can still help when one of them is wrong. All sound, KL is 0.0012."""
    assert np.mean(window_kl(None)) < 0.0016


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["spark", "qwen3"])
def test_the_methods_help_in_other_families(tmp_path, architecture):
    model = plant_outliers(write_checkpoint(tmp_path / "model", architecture, num_hidden_layers=2))
    window_kl = ablation(tmp_path, model)
    assert [method for method in AT_ANY_SIZE if not paired(window_kl(method), window_kl(None)).worse] == []
