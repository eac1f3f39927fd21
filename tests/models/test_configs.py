"""Configs are read as transformers reads them: the published ones, odd keys, and every rotary scaling."""

import json
import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from sparkport.models.architectures import ARCHITECTURES, read_architecture, text_config
from sparkport.models.architectures.inert_keys import INERT_KEYS, SHARED_KEYS, STORAGE_KEYS
from sparkport.models.architectures.places import fused_rows
from sparkport.models.checkpoint import Source
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.engine.rotary import rotary_tables
from sparkport.runtime.errors import SparkportError
from tests.families import FAMILIES, config_of, write_model
from tests.models.editing import IDS, snr
from tests.tiny import SHARED, needs_shared, write_checkpoint

PUBLISHED = sorted(path for path in (SHARED / "models/configs").glob("*.json") if path.stem != "qwen3.5")
OWN_CODE = {"AutoModelForCausalLM": "modeling.Model"}


def spec_of(config):
    return read_architecture(config, "config.json").spec("config.json")


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_config_gives_transformers_tensors_layers_and_angles(path):
    checkpoint = open_checkpoint(Source(config=str(path)))
    spec, config = checkpoint.spec, AutoConfig.for_model(**json.loads(path.read_text())).get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = {name: (place.height, *place.shape[1:][-1:]) for name, place in checkpoint.places.items()}
    parameters = fused_rows(shapes, checkpoint.architecture.modules)
    sizes = {parameter: sum(math.prod(shapes[name]) for name in parts) for parameter, parts in parameters.items()}
    assert sizes == {name: tensor.numel() for name, tensor in model.state_dict().items()}
    assert checkpoint.max_context == config.max_position_embeddings
    if layer_types := getattr(config, "layer_types", None):
        assert [kind == "sw" for kind in spec.kinds] == ["sliding" in name for name in layer_types]
    positions, rotary = np.arange(0, 4096, 13), type(model.model.rotary_emb)(config)
    for kind in set(spec.kinds) - {"conv", "delta"}:
        layer_type = [layer_types[spec.kinds.index(kind)]] if "gemma" in path.stem else []
        expected = rotary(torch.zeros(1), torch.tensor(positions)[None], *layer_type)
        assert snr(np.stack(expected), np.concatenate(rotary_tables(spec.rope[kind], positions))) > 90


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 128},
        {"rope_parameters": {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 512}},
        {"rope_scaling": {"type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7, "truncate": False}},
        {"rope_scaling": {"type": "yarn", "factor": 8.0, "attention_factor": 0.9, "beta_fast": 4, "beta_slow": 2}},
        {"rope_scaling": {"type": "longrope", "factor": 4.0, "short_factor": [1.5] * 16, "long_factor": [9.0] * 16}},
    ],
)
def test_each_scaling_gives_transformers_tables(keys):
    config, positions = config_of("mistral", model_type="llama", sliding_window=None, **keys), np.arange(0, 4096, 13)
    expected = LlamaRotaryEmbedding(AutoConfig.for_model(**deepcopy(config)))(
        torch.zeros(1), torch.tensor(positions)[None]
    )
    assert snr(np.stack(expected), np.concatenate(rotary_tables(spec_of(config).rope["full"], positions))) > 100


@pytest.mark.parametrize(
    ("family", "keys", "longest"),
    [
        ("mistral", {}, 4096),
        ("mistral", {"max_position_embeddings": None}, None),
        ("qwen3_yarn", {"max_position_embeddings": 256}, 4096),
        ("gemma3_multimodal", {}, 4096),
    ],
)
def test_the_longest_context(tmp_path, family, keys, longest):
    (tmp_path / "config.json").write_text(json.dumps(config_of(family, **keys)))
    assert open_checkpoint(Source(config=str(tmp_path))).max_context == longest


@pytest.mark.parametrize("auto_map", [None, {"AutoTokenizer": "tokens.Tokens"}])
def test_a_key_that_nothing_reads_passes_with_a_note(tmp_path, monkeypatch, auto_map):
    notes = []
    monkeypatch.setattr("sparkport.models.architectures.base.note", notes.append)
    plain = open_checkpoint(write_checkpoint(tmp_path / "plain", "qwen2"))
    keys = {"max_sequence_length": 9, "attention_bias": True, "auto_map": auto_map}
    odd = open_checkpoint(write_checkpoint(tmp_path / "odd", "qwen2", **keys))
    assert len(notes) == 1
    assert "max_sequence_length" in notes[0]
    assert odd.spec == plain.spec
    np.testing.assert_array_equal(Reference(odd).logits(IDS), Reference(plain).logits(IDS))


@pytest.mark.parametrize("family", ["granite", "gemma3_multimodal"])
def test_with_code_of_its_own_any_key_may_be_read(family):
    with pytest.raises(SparkportError, match="sets max_sequence_length"):
        spec_of(config_of(family, max_sequence_length=9) | {"auto_map": OWN_CODE})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen2", *(family for family in FAMILIES if "multimodal" not in family)])
def test_every_key_that_transformers_looks_for_is_implemented_inert_or_refused(tmp_path, monkeypatch, family):
    def spy(config, key):
        asked.add(key)
        return look_up(config, key)

    (write_model if family in FAMILIES else write_checkpoint)(tmp_path, family)
    asked, look_up = set(), PreTrainedConfig.__getattribute__
    monkeypatch.setattr(PreTrainedConfig, "__getattribute__", spy)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    model(torch.tensor([IDS]))
    monkeypatch.undo()
    known = ARCHITECTURES[model.config.model_type].model_fields.keys() | INERT_KEYS | STORAGE_KEYS | SHARED_KEYS
    assert "hidden_size" in asked
    unlisted = [key for key in sorted(asked - known) if key[0] != "_" and not hasattr(type(model.config), key)]
    assert not unlisted, " ".join(unlisted)


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3", {"is_causal": False}, "is_causal"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 64}}}, "different head sizes"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 64}}}, "intermediate_size"),
        ("gemma4_e2b", {"num_kv_shared_layers": 4}, "layer 2 no K and V"),
        ("gemma4_e2b", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ("granitemoe", {"num_experts_per_tok": 7}, "cannot choose 7 of 6"),
        ("granite", {"attention_bias": True}, "attention_bias"),
        ("mistral", {"layer_types": ["full_attention"] * 4}, "layer_types"),
        ("phi4", {"partial_rotary_factor": 0.5}, "6 factors for 4 pairs"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "no linear scaling"),
        ("gemma4", {"rope_parameters": {"sliding_attention": {"type": "yarn", "rope_theta": 1e4}}}, "yarn scaling"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "lists 2 of 4"),
        ("mistral", {"model_type": "qwen3_next"}, "not supported.*gate FOLDER --source"),
    ],
)
def test_what_a_family_does_not_implement_is_refused_by_name(family, keys, cause):
    with pytest.raises(SparkportError, match=cause):
        spec_of(config_of(family, **keys))


@pytest.mark.parametrize("family", FAMILIES)
def test_any_value_of_any_key_gives_a_spec_or_one_error(family):
    values = [None, 0, -1, 1, 3, 10**400, 1e308, 1e-320, True, "yarn", [], [0], {}, {"type": "yarn"}, {"x": {}}]
    config = text_config(config_of(family), "")
    changes = [{key: value} for key in ARCHITECTURES[config["model_type"]].model_fields for value in values]
    if scaling := config.get("rope_scaling"):
        changes += [{"rope_scaling": scaling | {key: value}} for key in (*scaling, "mscale") for value in values]
    accepted = 0
    for change in changes:
        try:
            architecture = read_architecture(config | change, "config.json")
            architecture.spec("config.json"), architecture.max_context()
            accepted += 1
        except SparkportError:
            pass
    assert 0 < accepted < len(changes)
