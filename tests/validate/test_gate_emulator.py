"""The default gate fails what is right on the CPU and wrong on the NPU."""

import json
from types import SimpleNamespace

import pytest

from sparkport import api
from sparkport.calibration.qdq import weights
from sparkport.export.mixers.attention import Attention
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.gate.emulation import choose_graphs, emulate, record_runs
from tests.calibration.qdq.test_faint_channels import fade
from tests.families import write_model
from tests.tiny import write_checkpoint


@pytest.fixture
def failures(tmp_path, emulator):
    """Build and gate a model of one layer. It is random, so it answers no case."""
    (tmp_path / "cases").write_text(json.dumps({"prompt": "Hi", "expect": "Paris", "max_tokens": 1}))

    def failures(source, **flags):
        shape = {"context": 48, "chunk": 16, "draft": 0, "out": tmp_path / "bundle"}
        bundle = api.build(model=source, **shape, **flags or {"quick": True, "calibration_tokens": 512}).bundle
        result = api.gate(bundle, cases=tmp_path / "cases", windows=2)
        return {check.name: check.detail for check in result.checks if not check.passed and check.name != "chat"}

    return failures


@pytest.mark.parametrize("mended", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("flags", [{}, pytest.param({"recipe": "fp16"}, marks=pytest.mark.slow)])
def test_norms_of_few_heads(failures, tmp_path, monkeypatch, mended, flags):
    if not mended:
        monkeypatch.setattr(Attention, "_norm", lambda self, stage, x, _, size: self.g.norm(stage, x, size))
    found = failures(write_checkpoint(tmp_path / "model", "qwen3", num_hidden_layers=1), **flags)
    assert not found if mended else list(found) == ["emulator"] and "layers_0_1_prefill.onnx" in found["emulator"]


@pytest.mark.slow
@pytest.mark.parametrize("mended", [True, False])
def test_faint_channels(failures, tmp_path, monkeypatch, mended):
    if not mended:
        monkeypatch.setattr(weights, "_LEAST_MULTIPLIER", 0)
    source = write_model(tmp_path / "model", "mistral", edit=fade, num_hidden_layers=1, tie_word_embeddings=False)
    assert list(failures(source)) == ([] if mended else ["emulator"])


@pytest.mark.slow
@pytest.mark.parametrize("without", [[], ["pad_rows"]])
def test_the_query_rows_of_the_8_gen_1(failures, tmp_path, without):
    source = write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1, num_attention_heads=6, hidden_size=96)
    found = failures(source, soc="8gen1", without=without, quick=True, calibration_tokens=512)
    assert list(found) == ["emulator"] * len(without)


@pytest.mark.parametrize(("steps", "passes"), [(1, True), (2, False)])
def test_a_faint_token_may_round_the_other_way_and_no_further(w4_bundle, steps, passes):
    bundle = Bundle(w4_bundle)
    [recorded] = record_runs(bundle, list(range(5, 53)), choose_graphs(bundle)[:1])
    [(_, outputs)] = recorded.runs
    outputs["v_new_0"][..., 0, :] = 129  # one step above zero
    moved = outputs | {"v_new_0": outputs["v_new_0"].copy()}
    moved["v_new_0"][..., 0, ::4] += steps
    npu = SimpleNamespace(device=SimpleNamespace(soc="8elite"), run=lambda *_: [moved], release=lambda _: None)
    [row] = emulate(bundle, npu, [recorded])
    assert (row.snr_db >= row.least_db) == passes


def test_every_slice_and_every_shape_is_chosen(w8_bundle):
    bundle = Bundle(w8_bundle)
    body, head = bundle.manifest.slices
    graphs = [{name: x.replace(file=f"{i}{x.file}") for name, x in body.graphs.items()} for i in range(5)]
    slices = [*(body.replace(name=f"s{i}", graphs=own) for i, own in enumerate(graphs)), head]
    bundle.manifest = bundle.manifest.replace(slices=slices)
    chosen = [(part.name, key.name) for part, key in choose_graphs(bundle)]
    assert chosen[:5] == [("s0", "prefill"), ("s1", "draft"), ("s2", "decode"), ("s3", "decode"), ("s4", "decode")]
    assert sorted(chosen[5:]) == [("head", "decode"), ("head", "draft"), ("head", "prefill")]
