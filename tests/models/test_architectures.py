import json
import math

import pytest

from sparkport.models.checkpoint import Source
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.rope import Llama3Scaling, Rope
from sparkport.runtime.errors import SparkportError
from tests.models.editing import LLAMA3, edit_json
from tests.tiny import SHARED, needs_shared, write_checkpoint


@needs_shared
@pytest.mark.parametrize("size", ["spark-1.7b", "spark-4b"])
def test_names_and_sizes_match_the_published_index(size):
    folder = SHARED / "models" / size
    index = json.loads((folder / "published-index.json").read_text())
    checkpoint = open_checkpoint(Source(config=str(folder / "config.json")))
    stored = {checkpoint.stored_names(name)[0]: math.prod(place.shape) for name, place in checkpoint.places.items()}
    assert stored.keys() == index["weight_map"].keys()
    assert sum(stored.values()) == index["metadata"]["total_parameters"]
    assert checkpoint.spec.rope == {"full": Rope(dims=64, theta=5e6), "sw": Rope(dims=256, theta=1e4)}


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 500000.0, "rope_scaling": LLAMA3},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500000}},
        {"rope_theta": 500000, "rope_scaling": LLAMA3 | {"type": "llama3"}},
    ],
)
def test_llama3_scaling_in_each_spelling(tmp_path, keys):
    scaling = Llama3Scaling(factor=8, low_freq_factor=1, high_freq_factor=4, original_context=64)
    spec = open_checkpoint(write_checkpoint(tmp_path, "llama", **keys)).spec
    assert spec.rope == {"full": Rope(dims=32, theta=5e5, scaling=scaling)}


def spark_rope(**keys):
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 1.0} | keys
    return {"rope_parameters": {"full_attention": rope, "sliding_attention": rope}}


@pytest.mark.parametrize(
    ("architecture", "keys", "named"),
    [
        ("spark", {"kv_focus_factor": 2}, "kv_focus_factor"),
        ("spark", {"gsq_int4": True}, "gsq_int4"),
        ("spark", {"rope_scaling": LLAMA3}, "rope_scaling"),
        ("spark", spark_rope(scaling_type="yarn"), "scaling_type"),
        ("spark", spark_rope(rope_type="yarn"), "rope_type"),
        ("spark", spark_rope(partial_rotary_factor=0.1), "cannot rotate 3"),
        ("spark", {"attention_bias": True}, "attention_bias"),
        ("spark", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("spark", {"gate_attn_act_mode": "tanh"}, "gate_attn_act_mode"),
        ("spark", {"num_hidden_layers": 5}, "layer_types lists 4"),
        ("spark", {"num_key_value_heads": 3}, "cannot share"),
        ("spark", {"sliding_window": None}, "no window"),
        ("spark", {"hidden_size": "64"}, "hidden_size"),
        ("spark", {"model_type": "mamba2"}, "'mamba2' is not supported"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers.*512"),
        ("llama", {"vocab_size": 1 << 21, "hidden_size": 1 << 18}, r"limit of 2\^33"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "llama3 scaling lacks"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3", {"rope_scaling": {"rope_type": "linear"}}, "lacks its factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised with gptq"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, architecture, keys, named):
    edit_json(write_checkpoint(tmp_path, architecture) / "config.json", **keys)
    with pytest.raises(SparkportError, match=named):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("key", ["head_dim", "sliding_window", "gate_attn_act_mode", "tie_word_embeddings"])
def test_spark_has_no_defaults(tmp_path, key):
    edit_json(write_checkpoint(tmp_path) / "config.json", drop=[key])
    with pytest.raises(SparkportError, match=f"{key}: Field required"):
        open_checkpoint(tmp_path)


def test_harmless_variants_give_the_same_spec(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", **spark_rope())
    variant = write_checkpoint(tmp_path / "variant", torch_dtype="bfloat16", rope_scaling=None, num_draft_layers=2)
    edit_json(variant / "config.json", drop=["dtype"], **spark_rope(rope_type="default"))
    assert open_checkpoint(variant).spec == open_checkpoint(plain).spec
