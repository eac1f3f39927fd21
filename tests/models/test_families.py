"""Each family's lazy reference and spec against what `from_pretrained` computes."""

from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from sparkport.models.carry import Carry
from sparkport.models.modeling import lazy_model
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.generate.rotary import rotary_tables
from tests.families import FAMILIES, write_model
from tests.models.by_the_spec import head_stages, layer_stages, side_inputs
from tests.models.editing import IDS, snr

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(family):
        folder = write_model(tmp_path_factory.mktemp(family), family)
        plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        return open_checkpoint(folder), plain.requires_grad_(False)

    return make


@each_family
@pytest.mark.parametrize("lean", [False, True])
def test_the_reference_equals_plain_transformers_past_the_window(made, monkeypatch, family, lean):
    if lean:
        monkeypatch.setattr(lazy_model, "RESIDENT_BYTES", 0)
        monkeypatch.setattr(lazy_model, "CHUNK_TOKENS", 5)
    checkpoint, plain = made(family)
    reference = Reference(checkpoint)
    tokens = reference.generate(IDS, 3, ())
    expected = plain(torch.tensor([IDS + tokens])).logits[0].numpy()
    assert snr(expected, reference.logits(IDS + tokens)) > 100
    assert tokens == expected[-4:-1].argmax(-1).tolist()


@each_family
def test_the_spec_says_what_transformers_computes_at_every_stage(made, family):
    checkpoint, plain = made(family)
    reference, spec, carry, shared = Reference(checkpoint), checkpoint.spec, Carry(IDS), {}
    x = checkpoint.embed(IDS) * spec.embedding_scale
    assert snr(reference.embed(IDS), x) > 120
    side = side_inputs(checkpoint, IDS) if spec.side else None
    for layer in range(spec.layers):
        expected, found = layer_stages(checkpoint, layer, x, side, shared), reference.stages(layer, x, carry)
        assert list(found) == list(expected)
        assert {name for name in found if snr(expected[name], found[name]) < 100} == set()
        x = expected["hidden"]
    expected, found = head_stages(checkpoint, x), reference.head_stages(x)
    assert min(snr(expected[name], found[name]) for name in expected) > 100
    assert snr(plain(torch.tensor([IDS])).logits[0].numpy(), expected["logits"]) > 100


@each_family
def test_rotary_tables_equal_transformers(made, family):
    checkpoint, plain = made(family)
    positions, rotary = np.arange(0, 512, 7), plain.get_decoder().rotary_emb
    for kind in set(checkpoint.spec.kinds):
        layer_type = [{"sw": "sliding_attention", "full": "full_attention"}[kind]] if "gemma" in family else []
        expected = rotary(torch.zeros(1), torch.tensor(positions)[None], *layer_type)
        for theirs, ours in zip(expected, rotary_tables(checkpoint.spec.rope[kind], positions), strict=True):
            assert ours.dtype == np.float32
            assert snr(theirs.numpy(), ours[0]) > 110
