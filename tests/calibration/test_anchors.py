import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import sparkport
import sparkport.api
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.bundle import Bundle, record_files, write_manifest
from sparkport.runtime.engine.anchors import FILE
from sparkport.runtime.errors import DamagedBundle
from sparkport.validate.metrics import snr_db
from tests.conftest import SMALL
from tests.families import write_model
from tests.tiny import write_checkpoint

FLAGS = ("--recipe", "w4a16", "--calibration-tokens", 256, *SMALL[:4], "--draft", 0)


def first_logits_snr(bundle, source, tokens):
    model, reference = sparkport.load(bundle), Reference(open_checkpoint(str(source)))
    return np.mean([snr_db(reference.logits([token]), model.logits([token])) for token in tokens])


def with_anchors(bundle, folder, contents):
    """A copy whose file has other contents, or is left out."""
    manifest = Bundle(shutil.copytree(bundle, folder)).manifest
    files = {name: record for name, record in manifest.files.items() if name != FILE}
    if contents:
        (folder / FILE).write_bytes(contents)
        files |= record_files(folder, [FILE])
    write_manifest(folder, manifest.replace(files=files))
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its ordinary tokens all point nearly one way, and its usual first token another."""
    folder = write_checkpoint(tmp_path_factory.mktemp("alike"), "llama", num_hidden_layers=2, tie_word_embeddings=False)
    tensors = load_file(folder / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    table[1:] += 10 * table[1]
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_tokens_that_are_no_anchors_gain_from_them(make, source, tmp_path):
    bundle, tokens = make("build", "--model", source, *FLAGS), range(290, 296)
    without = with_anchors(bundle, tmp_path / "copy", None)
    assert first_logits_snr(bundle, source, tokens) > first_logits_snr(without, source, tokens) + 6


def test_an_anchor_is_exact_with_borrowed_keys_side_inputs_and_capped_logits(make, tmp_path):
    source = write_model(tmp_path / "model", "gemma4_e2b")
    bundle = make("build", "--model", source, *FLAGS)
    assert first_logits_snr(bundle, source, Bundle(bundle).tokenizer.encode("-")) > 50


def test_the_draft_table_leaves_them_in_the_manifest(source, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkport.calibration.draft_table._affordable", lambda _: 512)  # a toy would get no table
    shape = {"context": 48, "chunk": 16, "draft": 4, "calibration_tokens": 256}
    built = sparkport.api.build(model=source, recipe="w4a16", out=tmp_path / "bundle", **shape)
    assert {FILE, "draft_table.safetensors"} <= Bundle(built.bundle).manifest.files.keys()


def test_a_damaged_file_is_named(make, source, tmp_path):
    damaged = with_anchors(make("build", "--model", source, *FLAGS), tmp_path / "copy", b"no tensors")
    with pytest.raises(DamagedBundle, match=FILE):
        sparkport.load(damaged).logits([290])
