"""The gradients that guide 4-bit rounding, against what noise in transformers' own weights does to the KL."""

import numpy as np
import pytest
import torch
import transformers

from sparkport.calibration.autograd import Backward
from sparkport.calibration.data.samples import SampleHost, TextSamples
from sparkport.calibration.data.spool import Spool
from sparkport.calibration.data.windows import Windows
from sparkport.calibration.methods.raise_bits import raise_bits
from sparkport.calibration.methods.weigh_outputs import weigh_outputs
from sparkport.calibration.recipe import Override, Recipe
from sparkport.calibration.segments import whole
from sparkport.export import graph as graphs
from sparkport.export.ops import Form
from sparkport.export.weights import CheckpointWeights
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.engine import driver
from tests.families import write_model
from tests.tiny import write_checkpoint

WINDOWS = np.random.default_rng(0).integers(3, 300, (16, 64)).tolist()


def prepared(folder, scratch):
    checkpoint = open_checkpoint(str(folder))
    settings = Settings(layers=(0, checkpoint.spec.layers), head=True, context=64)
    weights, spool = CheckpointWeights(checkpoint, settings), Spool(scratch / "spool")
    samples = TextSamples(Windows("", None, WINDOWS, [], ()), weights, weights.spec, settings)
    samples.start(spool, 0)
    return weights, samples, spool


@pytest.mark.parametrize("family", ["spark", "phi4", "qwen3_moe", "gemma4_e2b", "gemma4_moe"])
def test_the_gradient_is_the_slope_of_the_graph_in_onnxruntime(tmp_path, family):
    folder = (write_checkpoint if family == "spark" else write_model)(tmp_path / "model", family)
    weights, samples, spool = prepared(folder, tmp_path)
    graph, x = samples.layer_graph(0, Form()), spool["start", 0]
    feeds, random = (
        weights.layer(0) | driver.feeds(SampleHost(samples, 0, graph.signature, x)),
        np.random.default_rng(1),
    )
    above = random.standard_normal(x.shape, np.float32)
    below, matrices = Backward(graph, weights.layer(0))(feeds, above)
    nudge = np.float32(1e-4 * x.std() / below.std()) * below
    more, less = (whole(graph).run((feeds | {"x": x + step}).__getitem__)["hidden"] for step in (nudge, -nudge))
    assert np.vdot(above, more - less) == pytest.approx(2 * np.vdot(below, nudge), rel=0.02)
    assert set(matrices) == {name for name, weight in graph.stages.weights.items() if weight.role == "matrix"}


def test_harm_is_the_kl_that_noise_in_a_matrix_causes(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_PIECE_ROWS", 64)
    monkeypatch.setattr("sparkport.calibration.methods.weigh_outputs._TOKENS_AN_OUTPUT", 10**6)  # noise has no feedback
    folder = write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=2)
    harm = weigh_outputs(*prepared(folder, tmp_path), Form())
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    exact, share = model(torch.tensor(WINDOWS)).logits.log_softmax(-1), 0.03
    torch.manual_seed(0)
    for layer, module in ((0, "self_attn.q_proj"), (0, "mlp.up_proj"), (1, "self_attn.o_proj"), (1, "mlp.down_proj")):
        weight = model.get_parameter(f"model.layers.{layer}.{module}.weight")
        weight += (noise := share * weight.std() * torch.randn_like(weight))
        kl = (exact.exp() * (exact - model(torch.tensor(WINDOWS)).logits.log_softmax(-1))).sum(-1).mean()
        weight -= noise
        expected = harm[f"layer{layer}.{module.partition('.')[2]}.weight"] * weight.numel() * share**2 / 2
        assert float(kl) == pytest.approx(expected, rel=0.25)


def test_the_most_harmful_matrices_are_raised_within_four_and_a_half_bits(tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_key_value_heads": 1, "head_dim": 128}
    spec = open_checkpoint(str(write_checkpoint(tmp_path, "llama", **shape))).spec
    names = [name for layer in range(4) for name, size in spec.layer_shapes(layer).items() if len(size) == 2]
    worst = {"layer1.up_proj": 5, "layer0.o_proj": 4, "layer2.o_proj": 3, "layer3.k_proj": 2}
    harm = {name: worst.get(name.removesuffix(".weight"), 1) for name in names}
    own = Recipe(base="w4a16", override=(Override(stages="layer0.o_proj", bits=4),))
    # By name it has 4.41 bits, which leaves room for 200,000 weights and not for one matrix of the MLP.
    raised = raise_bits(own, harm, spec)
    assert [raised.bits(stage) for stage in worst] == [4, 4, 4, 8]
