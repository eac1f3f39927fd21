import pytest
from safetensors.numpy import load_file, save_file

from sparkport import api
from sparkport.validate.gate.limits import limits_for
from tests.tiny import write_checkpoint


@pytest.mark.parametrize("recipe", ["w8a16", "fp16"])
def test_biases_as_large_as_qwen2s_hold_on_the_emulator(tmp_path, emulator, capsys, recipe):
    source = write_checkpoint(
        tmp_path / "model",
        "qwen2",
        dtype="float32",
        tie_word_embeddings=False,
        num_hidden_layers=1,
        head_dim=128,
        rope_theta=1e6,
    )
    tensors = load_file(source / "model.safetensors")
    for side, bias in (("k", 425), ("q", 160)):  # in the slowest pair, where they hardly turn
        name = f"model.layers.0.self_attn.{side}_proj"
        tensors[f"{name}.weight"][63::64] = tensors[f"{name}.bias"][63::64] = 0
        tensors[f"{name}.bias"][63::128] = bias
    save_file(tensors, source / "model.safetensors")
    more = {"quick": True, "calibration_tokens": 512} if recipe == "w8a16" else {}
    made = api.build(model=source, recipe=recipe, context=48, chunk=16, draft=0, out=tmp_path / "out" / "b", **more)
    assert ("fp16 may not hold" in capsys.readouterr().err) == (recipe == "fp16")
    assert api.evaluate(made.bundle, windows=1, backend="qnn").kl <= limits_for(recipe).max_kl


def test_small_biases_cost_no_cycles(tmp_path):
    source = write_checkpoint(tmp_path / "model", "qwen2", num_hidden_layers=1)
    made = api.build(model=source, quick=True, calibration_tokens=64, context=16, chunk=2, out=tmp_path / "b")
    assert "balance_keys" not in made.methods
