import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparkport.models.activations import write_activations
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.models.editing import edit_tensors, snr
from tests.tiny import SMOL, write_checkpoint

PROMPT = "The tide came in, and then it went out again."
MODULES = {
    "attn_input": "self_attn.q_proj",
    "attn_output_input": "self_attn.o_proj",
    "ffn_input": "mlp.gate_proj",
    "ffn_down_input": "mlp.down_proj",
}


def read_f32bin(path):
    return np.fromfile(path, "<f4", offset=16).reshape(np.fromfile(path, "<i8", 2))


@pytest.mark.parametrize(
    ("model", "layer", "layers"),
    [("llama", "all", range(4)), ("qwen3", "1:3", [1, 2]), pytest.param(SMOL, None, [16], marks=pytest.mark.slow)],
)
def test_the_files_hold_what_hooks_on_transformers_see(tmp_path, model, layer, layers):
    model = model if model == SMOL else write_checkpoint(tmp_path / "model", model)
    plain, seen = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), {}
    for index in layers:
        for name, module in MODULES.items():
            path = tmp_path / f"out/deep/act_blk{index}_{name}.f32bin"
            plain.model.layers[index].get_submodule(module).register_forward_pre_hook(
                lambda _, inputs, path=path: seen.update({path: inputs[0][0].numpy()})
            )
    with torch.no_grad():
        plain(AutoTokenizer.from_pretrained(model)(PROMPT, return_tensors="pt").input_ids)
    assert write_activations(open_checkpoint(model), tmp_path / "out/deep", PROMPT, layer) == list(seen)
    for path, expected in seen.items():
        assert np.abs(read_f32bin(path) - expected).max() <= 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize(("count", "default"), [(4, 2), (16, 8), (17, 16)])
def test_the_default_layer_of_spark_and_its_gated_attention_output(tmp_path, count, default):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, num_hidden_layers=count))
    paths = write_activations(checkpoint, tmp_path, PROMPT, None)
    assert [path.name for path in paths] == [f"act_blk{default}_{name}.f32bin" for name in MODULES]
    reference = Reference(checkpoint)
    stages = reference.stages(default, reference.hidden([checkpoint.tokenizer().encode(PROMPT)], default)[0])
    assert snr(np.hstack(stages["attn_gated"]), read_f32bin(paths[1])) > 100


@pytest.mark.parametrize(
    ("prompt", "layer", "cause"),
    [
        *((None, layer, "out of range") for layer in ("4", "2:2", "0:0", "0:5")),
        *((None, layer, "Cannot read --layer") for layer in ("-1", "middle", "")),
        ("", None, "no tokens"),
        pytest.param("x" * 40000, None, "over the limit", id="long"),
        (None, "all", "NaN"),
    ],
)
def test_bad_input_leaves_nothing(tmp_path, prompt, layer, cause):
    folder = write_checkpoint(tmp_path / "model")
    edit_tensors(folder, {"model.layers.3.input_layernorm.weight": np.full(64, np.nan, np.float32)})
    with pytest.raises(SparkportError, match=cause):
        write_activations(open_checkpoint(folder), tmp_path / "out", prompt, layer)
    assert list(tmp_path.iterdir()) == [folder]


def test_an_output_path_that_is_a_file_is_refused(tmp_path):
    with pytest.raises(SparkportError, match="not a writable folder"):
        write_activations(open_checkpoint(write_checkpoint(tmp_path)), tmp_path / "config.json", None, None)
