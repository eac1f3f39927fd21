import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sparkport
from sparkport import api
from sparkport.runtime.bundle.manifest import Manifest
from sparkport.runtime.errors import SparkportError
from tests.bundles import copy, edit_manifest, manifest
from tests.tiny import write_checkpoint


def test_a_moved_bundle_gives_the_same_logits(w8_bundle, tmp_path):
    moved = copy(w8_bundle, tmp_path).rename(tmp_path / "élan vital")
    assert np.array_equal(sparkport.load(moved).logits([4, 5]), sparkport.load(w8_bundle).logits([4, 5]))


def flip_a_byte(bundle):
    data = bytearray((bundle / "head.data").read_bytes())
    data[500] ^= 1
    (bundle / "head.data").write_bytes(data)


def link_outside(bundle):
    (bundle / "head.data").rename(bundle.parent / "elsewhere")
    (bundle / "head.data").symlink_to(bundle.parent / "elsewhere")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda b: (b / "head.data").unlink(), "head.data is missing"),
        (lambda b: (b / "embedding.bin").write_bytes(b"x"), "has 1 bytes"),
        (flip_a_byte, "recorded hash"),
        (link_outside, "outside the bundle"),
        (lambda b: (b / "manifest.json").write_text('{"format'), "not valid JSON"),
        (lambda b: (b / "manifest.json").unlink(), "not a bundle"),
        (lambda b: edit_manifest(b, lambda m: m.update(format_version=4, novel=1)), "Upgrade sparkport"),
        (lambda b: edit_manifest(b, lambda m: m.update(tokenizer="../tokenizer.json")), "outside the bundle"),
        (lambda b: edit_manifest(b, lambda m: m["slices"][0].update(weights="/etc/x")), "outside the bundle"),
        (lambda b: edit_manifest(b, lambda m: m["slices"][0].update(weights="C:\\x")), "outside the bundle"),
        (lambda b: edit_manifest(b, lambda m: m["settings"].update(context=99)), "do not fit the settings"),
        (lambda b: edit_manifest(b, lambda m: m["slices"].pop(0)), "do not cover"),
    ],
)
def test_damage_is_named(cli, w8_bundle, tmp_path, damage, words):
    bundle = copy(w8_bundle, tmp_path)
    damage(bundle)
    assert cli("generate", bundle, "--prompt", "hi").refused(words)


def test_a_slice_cannot_generate(cli, make, checkpoint):
    bundle = make("export", "--model", checkpoint, "--layers", "0:2")
    assert cli("generate", bundle, "--prompt", "hi").refused("layers 0:2 of 4", "sparkport build")


@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_a_changed_manifest_is_read_faithfully_or_refused_clearly(w8_bundle, data):
    node = document = manifest(w8_bundle)
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 4))):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, -1, 0, 10**15, "..", "x", [], {}, [1, 0]]))
    try:
        parsed = Manifest.parse(document, "The manifest", "Build again.")
    except SparkportError as error:
        assert str(error).startswith("The manifest: ") and "\n" not in str(error)
    else:
        assert Manifest.model_validate_json(parsed.model_dump_json()) == parsed


def test_a_loaded_model_never_mixes_in_the_weights_of_a_rebuilt_bundle(tmp_path):
    shape = {"recipe": "fp32", "context": 32, "chunk": 8, "draft": 0, "out": tmp_path / "bundle"}
    old, new = (write_checkpoint(tmp_path / str(seed), seed=seed, num_hidden_layers=1) for seed in (0, 1))
    with sparkport.load(api.build(model=old, **shape).bundle) as model:
        before = model.logits([5, 6, 7])
        if sys.platform == "win32":  # there the open files cannot be replaced
            with pytest.raises(sparkport.SparkportError, match="in use"):
                api.build(model=new, **shape)
            assert (model.logits([5, 6, 7]) == before).all()
            return
        api.build(model=old, **shape)
        assert (model.logits([5, 6, 7]) == before).all()
        api.build(model=new, **shape)
        with pytest.raises(sparkport.SparkportError, match="changed since it was loaded"):
            model.logits([5, 6, 7], prefill=False)
