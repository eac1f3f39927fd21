"""Each family's graphs, against the transformers class that made and saved the model."""

import numpy as np
import pytest
import torch
import transformers

import sparkport
from sparkport import api
from sparkport.validate.metrics import snr_db
from tests.families import FAMILIES, write_model

TOKENS = [0, *np.random.default_rng(0).integers(5, 290, 27).tolist()]
SHAPE = {"context": 32, "chunk": 16, "draft": 0}
QUICK = {"quick": True, "calibration_tokens": 512}
EVERY_OP = ("gemma4_e2b", "gemma4_moe")


def some_slow(*quick):
    return [pytest.param(family, marks=() if family in quick else pytest.mark.slow) for family in FAMILIES]


def plain_logits(folder, tokens=TOKENS):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([tokens])).logits[0].detach().numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_float_graphs_are_the_model_past_the_window(tmp_path, family):
    source, layout = write_model(tmp_path / "model", family), "roll" if "gemma4" in family else "ring"
    made = api.build(model=source, recipe="fp32", cache_layout=layout, out=tmp_path / "bundle", **SHAPE)
    with sparkport.load(made.bundle) as model:
        for prefill in (True, False):
            assert min(map(snr_db, plain_logits(source), model.logits(TOKENS, prefill))) >= 90


@pytest.mark.parametrize("family", some_slow(*EVERY_OP))
def test_w8a16_runs_whole_on_the_emulator_and_no_stage_is_at_fault(tmp_path, emulator, family):
    source = write_model(tmp_path / "model", family)
    bundle = api.build(model=source, out=tmp_path / "bundle", **SHAPE, **QUICK).bundle
    with sparkport.load(bundle) as cpu, sparkport.load(bundle, "qnn") as npu:
        here, there = (model.logits(TOKENS[:17]) for model in (cpu, npu))
        # The median, since a near tie between two experts may fall either way.
        assert np.median(list(map(snr_db, plain_logits(source), here))) >= 20
        assert np.median(list(map(snr_db, here[1:], there[1:]))) >= 35
        assert snr_db(plain_logits(source, [7, 8]), cpu.logits([7, 8])) >= 15
    assert api.bisect(bundle, tokens=12).fault is None
