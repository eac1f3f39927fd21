"""A stage that only the layer knows of is handled by every other part."""

import numpy as np
import onnx
import pytest

import sparkport
from sparkport import api
from sparkport.export import layer
from sparkport.export.graph import describe
from sparkport.export.ops import Form
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.spec import Sizes
from sparkport.validate.metrics import snr_db
from tests.tiny import write_checkpoint
from tests.validate.faults import copy, edit_graphs

SHAPE = {"context": 32, "chunk": 8, "draft": 0}


@pytest.fixture
def source(tmp_path, monkeypatch):
    def mlp_and_norm(g, number, h, mlp=layer.mlp):
        return g.norm("made_up", mlp(g, number, h), g.spec.hidden, gain=False)

    monkeypatch.setattr(layer, "mlp", mlp_and_norm)
    return write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=2)


def test_export_and_calibration_take_a_made_up_norm(source, tmp_path):
    import torch
    import transformers

    model, ids = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), list(range(24))
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda _, __, y: torch.nn.functional.rms_norm(y, y.shape[-1:], eps=1e-6))
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    # Fitting would go wrong if it took the norm for the residual Add, and rotating if it folded through the norm.
    for recipe, more, least in (("fp32", {}, 100), ("w8a16", {"with_": "fit_outputs", "calibration_tokens": 2048}, 30)):
        made = api.build(model=source, recipe=recipe, out=tmp_path / recipe, **SHAPE, **more)
        with sparkport.load(made.bundle) as loaded:
            assert snr_db(expected, loaded.logits(ids)) > least


def test_stages_and_bisect_take_a_made_up_norm(source, tmp_path):
    bundle = api.build(model=source, quick=True, calibration_tokens=256, out=tmp_path / "made", **SHAPE).bundle
    api.stages(bundle, stage="layer1.made_up", tokens=9, dump=tmp_path / "dump")
    assert np.sqrt((np.load(tmp_path / "dump/layer1.made_up.npy") ** 2).mean(-1)) == pytest.approx(1, abs=0.01)
    assert api.bisect(bundle, against="float", tokens=12).fault is None

    def spoil(graph):
        [norm] = (node for node in graph.node if node.name == "layer1.made_up")
        next(a for a in norm.attribute if a.name == "epsilon").CopyFrom(onnx.helper.make_attribute("epsilon", 1.0))

    spoilt = edit_graphs(copy(bundle, tmp_path), spoil)
    assert api.bisect(spoilt, against="float", tokens=12).first_bad_stage == "layer1.made_up"


def test_the_estimate_takes_a_made_up_norm(source, monkeypatch, emulator):
    flags = {"config": source / "config.json", "layers": "0:1", "context": 32, "chunk": 2, "draft": 0}
    with_norm = api.estimate(**flags).decode.cycles
    monkeypatch.undo()
    assert with_norm > api.estimate(**flags).decode.cycles


def test_sizes_belong_to_each_layer(checkpoint):
    spec = open_checkpoint(checkpoint).spec.replace(resized={3: Sizes(mlp=96, heads=2, kv_heads=1, head_dim=64)})
    for number in (2, 3):
        weights = describe(spec, number, Form()).weights
        assert {name: weight.shape[::-1] for name, weight in weights.items()} == spec.layer_shapes(number)
    assert weights["layer3.k_proj.weight"].shape == (64, 64) and weights["layer3.down_proj.weight"].shape == (96, 64)
