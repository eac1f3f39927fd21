"""Each family's graphs, against the transformers class that made and saved the model."""

import numpy as np
import onnx
import pytest
import torch
import transformers

import sparkport
from sparkport import api
from sparkport.validate.metrics import snr_db
from tests.families import FAMILIES, write_model
from tests.outliers import plant_outliers
from tests.validate.faults import edit_graphs

TOKENS = [0, *np.random.default_rng(0).integers(5, 290, 27).tolist()]
SHAPE = {"context": 64, "chunk": 32, "draft": 0}
QUICK = {"quick": True, "calibration_tokens": 512}
TWO_KINDS = ["sliding_attention", "full_attention"]
EVERY_OP = ("gemma4_e2b", "gemma4_moe")


def some_slow(*quick):
    return [pytest.param(family, marks=() if family in quick else pytest.mark.slow) for family in FAMILIES]


def plain_logits(folder, tokens=TOKENS):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([tokens]), use_cache=False).logits[0].detach().numpy()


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
        # A near tie between two experts may fall either way, and all later tokens of its sequence read the result.
        sequences = TOKENS, TOKENS[::-1], TOKENS[9:] + TOKENS[:9]
        here, there = (np.concatenate([model.logits(tokens) for tokens in sequences]) for model in (cpu, npu))
        assert np.median(list(map(snr_db, plain_logits(source), here))) >= 20
        assert np.median(list(map(snr_db, here, there))) >= 35
        assert snr_db(plain_logits(source, [7, 8]), cpu.logits([7, 8])) >= 15
    assert api.bisect(bundle, tokens=12).fault is None


def test_gemma_with_outliers_stays_accurate(tmp_path):
    """Its stream cannot be rotated, so it is the norms' gains that have to even out the channels."""
    source = plant_outliers(write_model(tmp_path / "model", "gemma3", num_hidden_layers=2, layer_types=TWO_KINDS))
    kls = {}
    for name, without in (("default", None), ("plain", ["smooth", "first_token"])):
        made = api.build(model=source, calibration_tokens=2048, without=without, out=tmp_path / name, **SHAPE)
        kls[name] = api.evaluate(made.bundle, windows=8).kl
    assert kls["default"] < 0.002 and kls["default"] < kls["plain"] / 2, kls


def test_a_near_tie_is_no_fault_but_a_wrong_choice_is(tmp_path):
    def twins(model):
        router = model.model.layers[0].mlp.gate.weight
        router.data[1::2] = router.data[::2] * (1 + 1e-6)

    sizes = {"num_hidden_layers": 1, "num_experts": 10, "num_experts_per_tok": 3, "mlp_only_layers": []}
    source = write_model(tmp_path / "model", "qwen3_moe", dtype="float32", edit=twins, **sizes)
    bundle = api.build(model=source, out=tmp_path / "tied", **SHAPE, **QUICK).bundle
    found = api.bisect(bundle, tokens=16)
    rows = {row.stage: row for layer in found.layers for row in layer.stages}
    assert found.fault is None and rows["layer0.routing"].near_ties > 0
    assert {"layer0.router", "layer0.expert_product", "layer0.experts_out"} <= rows.keys()

    def choose_the_worst(graph):
        next(n for n in graph.node if n.op_type == "TopK").attribute.append(onnx.helper.make_attribute("largest", 0))

    assert api.bisect(edit_graphs(bundle, choose_the_worst), tokens=16).first_bad_stage == "layer0.routing"


@pytest.mark.parametrize("layers", [pytest.param("1:5", marks=pytest.mark.slow), "4:6"])
def test_some_layers_take_side_inputs_and_shared_keys_from_outside(tmp_path, layers):
    flags = {"model": write_model(tmp_path / "model", "gemma4_e2b"), "layers": layers, "context": 16}
    floats = api.export(lm_head=False, out=tmp_path / "float", **flags).bundle
    acts = api.capture(out=tmp_path / "acts.npz", **flags).file
    for name, samples in (("captured", {"acts": acts}), ("text", QUICK)):
        made = api.calibrate(floats, out=tmp_path / name, **samples)
        assert min(part.snr_db for part in made.slices if part.snr_db is not None or name == "captured") > 20
    assert api.bisect(made.bundle, tokens=12).fault is None
