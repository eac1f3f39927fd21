import json

import numpy as np
import pytest

from sparkport.models.checkpoint import Source
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.models.editing import edit_json, edit_tensors, read_all
from tests.tiny import write_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 3415314432\n"


def refused(model, cause):
    with pytest.raises(SparkportError, match=cause):
        checkpoint = open_checkpoint(model)
        checkpoint.require(checkpoint.places)


def safetensors(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: POINTER, "Git LFS pointer"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"<!DOCTYPE html><html>", "not a safetensors file"),
        (lambda data: (1 << 60).to_bytes(8, "little") + data[8:], "over the limit of 100 MiB"),
        (lambda data: data[:9] + b"\xff" + data[10:], "damaged header"),
        (lambda _: safetensors({"a": {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 1 << 42]}}), "limit"),
        (lambda _: safetensors({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}), "size of a"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, cause):
    shard = write_checkpoint(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    refused(tmp_path, f"{shard.name}.*{cause}")


def test_a_missing_shard_matters_only_to_the_layers_in_it(tmp_path):
    (write_checkpoint(tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    checkpoint = open_checkpoint(tmp_path)
    checkpoint.require(checkpoint.spec.layer_shapes(0))
    refused(tmp_path, "shard model-00002-of-00002.safetensors is missing")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, f"lacks the tensor {UP}"),
        ({UP: np.zeros((64, 128), np.float32)}, r"\[64, 128\], but its config needs \[128, 64\]"),
        ({UP: np.zeros((128, 64), np.int8)}, "as int8"),
        ({UP.replace("weight", "bias"): np.zeros(128, np.float32)}, "up_proj.bias, that its config does not"),
        ({UP.replace("weight", "lora_A.weight"): np.zeros((4, 64), np.float32)}, "LoRA adapter"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, changes, cause):
    edit_tensors(write_checkpoint(tmp_path), changes)
    refused(tmp_path, cause)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_weights_that_are_not_finite_are_refused(tmp_path, dtype, value):
    values = np.full((128, 64), 65280, dtype)
    edit_tensors(write_checkpoint(tmp_path), {UP: values})
    read_all(open_checkpoint(tmp_path))
    values[-1, -1] = value
    edit_tensors(tmp_path, {UP: values})
    with pytest.raises(SparkportError, match=r"layer1\.up_proj\.weight.*NaN or infinity"):
        read_all(open_checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("removed", "added", "cause"),
    [
        (["model.safetensors"], "pytorch_model.bin", "only pickled weights"),
        (["model.safetensors", "config.json"], "consolidated.00.pth", "only pickled weights"),
        (["model.safetensors", "config.json"], "adapter_config.json", "LoRA adapter"),
        (["model.safetensors", "config.json"], "tiny-Q4_0.gguf", "--model .*tiny-Q4_0.gguf"),
        (["model.safetensors"], "model-00001-of-00002.safetensors", "Fetch the index"),
        (["config.json"], "README.md", "has no config.json"),
        ([], "config.json", "not valid JSON"),
    ],
)
def test_a_folder_is_named_for_what_it_is(tmp_path, removed, added, cause):
    write_checkpoint(tmp_path)
    for name in removed:
        (tmp_path / name).unlink()
    (tmp_path / added).write_bytes(b"content")
    refused(tmp_path, cause)


@pytest.mark.parametrize("shard", ["../other/model.safetensors", "..\\other\\model.safetensors", "{other}", "a\0b"])
def test_an_index_cannot_leave_its_folder(tmp_path, shard):
    other = write_checkpoint(tmp_path / "other") / "model.safetensors"
    index = write_checkpoint(tmp_path / "model", shards=2) / "model.safetensors.index.json"
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | {UP: shard.format(other=other)})
    refused(index.parent, "not a file inside it")


def test_wrong_arguments_are_explained(tmp_path):
    write_checkpoint(tmp_path)
    refused(tmp_path / "absent", "no folder or file")
    refused("", "no folder or file")
    refused(tmp_path / "absent.gguf", "no file")
    refused(tmp_path / "model.safetensors", "Pass the model's folder")
    with pytest.raises(SparkportError, match="one or the other"):
        open_checkpoint(Source(model=str(tmp_path), config=str(tmp_path / "config.json")))
    with pytest.raises(SparkportError, match="no model_type"):
        open_checkpoint(Source(config=str(tmp_path / "tokenizer_config.json")))
