import os
import shutil

import pytest

from sparkport.api.outputs import guard_outputs
from sparkport.runtime.errors import SparkportError
from tests.bundles import copy, edit_manifest


@pytest.fixture
def inputs(tmp_path, checkpoint, fp32_bundle):
    bundle, model = copy(fp32_bundle, tmp_path), shutil.copytree(checkpoint, tmp_path / "model")
    edit_manifest(bundle, lambda data: data["source"].update(model=str(model)))
    (tmp_path / "texts").mkdir()
    for name in ("texts/a.txt", "recipe.toml"):
        (tmp_path / name).write_text("mine")
    return [bundle, [tmp_path / "texts"], str(tmp_path / "recipe.toml"), None, "w8a16", {"model": None}]


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    "name",
    [
        "copy/manifest.json",
        "copy/embedding.bin",
        "model/config.json",
        "model/tokenizer.json",
        "texts/a.txt",
        "recipe.toml",
    ],
)
def test_no_name_of_an_input_is_an_output(inputs, tmp_path, name, link):
    out = tmp_path / name
    if link:
        link(out, out := tmp_path / "out.json")
    with pytest.raises(SparkportError, match="would be lost"):
        guard_outputs(None, out, inputs=inputs)


def test_bundles_and_models_are_safe_from_commands_that_do_not_read_them(inputs, tmp_path):
    cached = tmp_path / "hub/models--a--b/snapshots/1"
    cached.mkdir(parents=True)
    (tmp_path / "elsewhere").symlink_to("copy")
    shard = next(tmp_path.glob("model/*.safetensors"))
    for out in (shard, tmp_path / "elsewhere/embedding.bin", tmp_path / "copy/validation.json", cached / "config.json"):
        with pytest.raises(SparkportError, match="would be lost"):
            guard_outputs(out)


def test_a_folder_that_is_replaced_holds_no_input(inputs, tmp_path):
    for given in (tmp_path / "copy", tmp_path / "copy/tokenizer.json"):
        with pytest.raises(SparkportError, match="would be lost"):
            guard_outputs(folder=tmp_path / "copy", inputs=[given])
    (tmp_path / "copy/notes.txt").write_text("kept by a rebuild")
    guard_outputs(folder=tmp_path / "copy", inputs=[tmp_path / "copy/notes.txt", {"model": tmp_path / "model"}])


def test_an_earlier_output_may_be_written_again_but_not_twice_at_once(inputs, tmp_path):
    for name in ("parity.json", "copy/parity.json", "model/parity.json"):
        (tmp_path / name).write_text("{}")
        guard_outputs(tmp_path / name, inputs=inputs)
    with pytest.raises(SparkportError, match="Two outputs"):
        guard_outputs(tmp_path / "new", tmp_path / "texts/../new")


def test_capture_spares_the_source(cli, inputs, tmp_path):
    shard = next(tmp_path.glob("model/*.safetensors"))
    before = shard.read_bytes()
    assert cli("capture", "--model", tmp_path / "model", "--out", shard).refused(shard, "would be lost")
    assert shard.read_bytes() == before
