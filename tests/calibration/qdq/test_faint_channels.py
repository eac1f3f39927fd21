"""Trained models have channels that have all but died, and the NPU saturates those whose scale is too small."""

import pytest
import torch
import transformers

import sparkport
from sparkport import api
from sparkport.validate.metrics import snr_db
from tests.families import write_model

TOKENS = [0, *range(9, 20)]


def fade(model):
    mlp = model.model.layers[0].mlp
    for matrix in (mlp.gate_proj, mlp.up_proj, model.lm_head):
        rows = matrix.weight[1::2]
        rows *= torch.logspace(0, -9, len(rows))[:, None]


@pytest.mark.parametrize(("recipe", "least_db"), [("w8a16", 30), ("w4a16", 12)])
def test_faint_channels_stay_faint_on_the_emulator(tmp_path, emulator, recipe, least_db):
    source = write_model(tmp_path / "model", "mistral", edit=fade, num_hidden_layers=1, tie_word_embeddings=False)
    shape = {"context": 64, "chunk": 32, "draft": 0, "quick": True, "calibration_tokens": 512}
    bundle = api.build(model=source, recipe=recipe, out=tmp_path / "bundle", **shape).bundle
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with sparkport.load(bundle) as cpu, sparkport.load(bundle, "qnn") as npu:
        here, there = cpu.logits(TOKENS)[1:], npu.logits(TOKENS)[1:]
    assert snr_db(here, there) >= 35
    assert snr_db(original(torch.tensor([TOKENS])).logits[0, 1:].detach().numpy(), there) >= least_db
