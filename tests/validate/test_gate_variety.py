"""The gate and `verify` follow the manifest: shorter contexts, side inputs, shared K and V, and a rescored head."""

import json

import pytest

from sparkport import api
from sparkport.api import choices
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.gate.checks.source_tensors import check_source_tensors, source_digests
from tests.families import FAMILIES, write_model
from tests.tiny import write_checkpoint
from tests.validate.faults import copy, edit_graphs, edit_table, flip_byte, garble, reseal

pytestmark = pytest.mark.slow

SHAPE = {"context": 48, "chunk": 16, "draft": 4}
QUICK = {"quick": True, "calibration_tokens": 512}


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "cases").write_text(json.dumps({"prompt": "Hi", "expect": "Paris", "max_tokens": 1}))
    return lambda bundle, **flags: api.gate(bundle, cases=tmp_path / "cases", windows=1, emulator=False, **flags)


def failures(result):
    """A random model answers no case."""
    return {check.name: check.detail for check in result.checks if not check.passed and check.name != "chat"}


def test_a_shorter_context_is_run_to_its_own_end(gate, short_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(choices, "SHORTER_CONTEXTS", (24,))
    bundle = api.build(model=short_checkpoint, out=tmp_path / "made", **SHAPE, **QUICK).bundle
    result = gate(edit_graphs(bundle, garble("x", 23, 23), ["decode_24"]))
    assert {row.graph for row in result.graphs} == set(Bundle(bundle).keys) and len(result.graphs) == 6
    assert all(row.by_position[-1].last == row.context - 1 and row.by_position[0].first <= 1 for row in result.graphs)
    assert [row.graph for row in result.graphs if row.fault] == ["decode_24"]
    assert failures(result)["graphs"].startswith("decode_24 is wrong at position 23:")


def test_side_inputs_and_shared_keys(gate, tmp_path):
    source = write_model(tmp_path / "model", "gemma4_e2b")
    bundle = api.build(model=source, recipe="fp32", out=tmp_path / "made", **SHAPE).bundle
    assert not failures(gate(bundle))
    assert api.verify(bundle, out=tmp_path / "parity").logits_snr_db >= 90
    last = Bundle(bundle).spec.layers - 1
    assert api.verify(model=source, layers=f"{last}:", context=20, out=tmp_path / "parity").logits_snr_db >= 90
    flip_byte(bundle / "side_table.bin")
    assert failures(gate(reseal(bundle)))["source_tensors"] == "side_table.weight differs from the source's."


def test_a_rescored_head(gate, tmp_path):
    source = write_model(tmp_path / "model", "granite", tie_word_embeddings=False)
    bundle = api.build(model=source, recipe="w4a16-fast", out=tmp_path / "made", **SHAPE, **QUICK).bundle
    assert not failures(gate(bundle, min_top1=0))
    broken = edit_table(copy(bundle, tmp_path), -1, "head_gain", lambda gain: gain * 1.001)
    flip_byte(broken / "head.bin")
    detail = failures(gate(reseal(broken), min_top1=0))["source_tensors"]
    assert "the head's gain differs" in detail and "the head's table differs" in detail


def test_an_embedding_table_of_8_bits(short_bundle, short_checkpoint, tmp_path):
    api.package(short_bundle, out=tmp_path / "small", format="bundle", cpu=True, embedding_bits=8)
    bundle = Bundle(tmp_path / "small")
    digests = list(source_digests(bundle, open_checkpoint(short_checkpoint)))
    assert check_source_tensors(bundle, digests).passed
    flip_byte(bundle.folder / bundle.manifest.embedding.scales)
    assert "(its scales) differs" in check_source_tensors(Bundle(reseal(bundle.folder)), digests).detail


@pytest.mark.parametrize(("family", "flags"), [("spark", {"gelu": "sigmoid", **QUICK}), ("gemma4_e2b", QUICK)])
def test_healthy_tables_pass(gate, tmp_path, family, flags):
    source = (write_model if family in FAMILIES else write_checkpoint)(tmp_path / "model", family)
    result = gate(api.build(model=source, out=tmp_path / "made", context=16, chunk=8, draft=0, **flags).bundle)
    assert "tables" not in failures(result)
