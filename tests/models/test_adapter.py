"""Adapters that peft saved, against peft's own merge."""

import shutil

import numpy as np
import pytest

from sparkport.models.checkpoint import Source
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.bundles import manifest
from tests.families import write_model
from tests.models.editing import IDS, edit_json, edit_tensors, snr, tensors_of
from tests.models.writers import write_gguf
from tests.tiny import write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PATTERNS = {"rank_pattern": {"v_proj": 2, r"1\.mlp\.up_proj": 6}, "alpha_pattern": {r"^model\.layers\.0\..*": 3}}
TABLES = ["embed_tokens", "lm_head"]


def train(base, folder, vocab=None, edit=None, **options):
    """Save an adapter with random values. Return the logits of peft's merge of what was saved."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    def load():
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        if vocab:
            model.resize_token_embeddings(vocab, mean_resizing=False)
        return model

    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(load(), peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    edit_json(folder / "adapter_config.json", **edit or {})
    with torch.no_grad():
        return peft.PeftModel.from_pretrained(load(), folder).merge_and_unload()(torch.tensor([IDS])).logits[0].numpy()


def adapted(base, adapter):
    return open_checkpoint(Source(model=str(base), adapter=str(adapter)))


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "options",
    [
        PATTERNS | {"use_rslora": True, "bias": "all"},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": TABLES, "vocab": 310},
        {"vocab": 310},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": TABLES, "vocab": 310},
        {"trainable_token_indices": [IDS[3], 305, IDS[0]], "vocab": 310},
    ],
    ids=str,
)
def test_the_merge_equals_pefts(tmp_path, tied, options):
    base = write_checkpoint(tmp_path / "base", "qwen2", num_hidden_layers=2, tie_word_embeddings=tied)
    expected = train(base, tmp_path / "lora", **options)
    assert snr(expected, Reference(adapted(base, tmp_path / "lora")).logits(IDS)) > 100
    assert snr(expected[:, :300], Reference(open_checkpoint(base)).logits(IDS)) < 30


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "gemma3_multimodal", "gemma4_e2b", "granitemoe"])
def test_fused_matrices_and_multimodal_names_merge_as_in_peft(tmp_path, family):
    base = write_model(tmp_path / "base", family)
    expected = train(base, tmp_path / "lora", target_modules=["q_proj", "qkv_proj", "o_proj"])
    assert snr(expected, Reference(adapted(base, tmp_path / "lora")).logits(IDS)) > 100


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]}),
        ("granitemoe", {"target_modules": [], "target_parameters": ["router.weight", "gate_up_proj", "down_proj"]}),
        ("gemma4_moe", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_a_lora_on_experts_merges_as_in_peft_however_they_are_stored(tmp_path, family, options):
    base = write_model(tmp_path / "base", family, **{"mlp_only_layers": []} if family == "qwen3_moe" else {})
    expected = train(base, tmp_path / "lora", **options)
    assert snr(expected, Reference(adapted(base, tmp_path / "lora")).logits(IDS)) > 100


@pytest.mark.parametrize(
    "edit",
    [
        {"target_modules": ["q_proj", "up_proj"]},
        {"target_modules": r".*1\.mlp\..*_proj"},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 1},
        {"exclude_modules": ["down_proj"]},
        {"unsloth_training_method": "lora", "init_lora_weights": "nora"},
        {"init_lora_weights": "mica"},
    ],
    ids=str,
)
def test_an_edited_config_is_read_as_peft_reads_it(tmp_path, edit):
    base = write_checkpoint(tmp_path / "base", "llama", num_hidden_layers=2)
    expected = train(base, tmp_path / "lora", edit=edit)
    assert snr(expected, Reference(adapted(base, tmp_path / "lora")).logits(IDS)) > 100


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("trained")
    base = write_checkpoint(folder / "base", "llama", num_hidden_layers=2)
    logits = train(base, folder / "lora", vocab=304, modules_to_save=TABLES)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<one>", "<two>"])
    tokenizer.save_pretrained(folder / "lora")
    return base, folder / "lora", logits


@pytest.fixture
def lora(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "lora")


def test_a_bundle_has_the_adapter_and_finds_it_again(cli, make, trained, lora, tmp_path):
    import sparkport

    bundle = make("build", "--adapter", lora, "--recipe", "fp32", "--context", 32, "--chunk", 16, "--draft", 0)
    assert (manifest(bundle)["source"]["model"], manifest(bundle)["source"]["adapter"]) == (str(trained[0]), str(lora))
    with sparkport.load(bundle) as model:
        assert snr(trained[2], model.logits(IDS)) > 90 and model.bundle.tokenizer.encode("<two>") == [301]
    verify = ("verify", bundle, "--out", tmp_path / "parity.json", "--min-snr", 90)
    assert cli(*verify).status == 0
    edit_json(lora / "adapter_config.json", lora_alpha=7)
    assert cli(*verify).refused("hashes differ", "--adapter")
    shutil.rmtree(lora)
    assert cli(*verify).refused("with the adapter", "--adapter")
    assert cli(*verify, "--adapter", trained[1]).status == 0


def test_the_base_may_be_a_gguf_file(trained, tmp_path):
    base = write_gguf(trained[0], tmp_path / "base.gguf", "BF16")
    assert snr(trained[2], Reference(adapted(base, trained[1])).logits(IDS)) > 100


def test_an_adapter_beside_the_weights_gets_a_word(trained, lora, capsys):
    shutil.copytree(trained[0], lora, dirs_exist_ok=True)
    assert open_checkpoint(lora).spec.vocab == 300
    assert f"not applied. Unless the weights have it already, pass --adapter {lora}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"use_dora": True}, "a DoRA adapter"),
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed its base.*pissa"),
        ({"use_something_new": True}, "variant of LoRA.*use_something_new"),
        ({"drop": ["peft_type"], "lora_parameters": {}}, "an MLX adapter"),
        ({"r": 8}, "two factors of rank 8"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
    ],
)
def test_other_kinds_are_refused_by_name(trained, lora, keys, cause):
    edit_json(lora / "adapter_config.json", **keys)
    with pytest.raises(SparkportError, match=cause):
        adapted(trained[0], lora)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"num_hidden_layers": 1}, "changes layers.1.*does not have"), ({"intermediate_size": 96}, r"base's is \[96, 64")],
)
def test_another_base_is_refused(trained, tmp_path, keys, cause):
    base = write_checkpoint(tmp_path, "llama", **{"num_hidden_layers": 2} | keys)
    with pytest.raises(SparkportError, match=cause):
        adapted(base, trained[1]).require(["layer0.up_proj.weight"])


def test_a_tied_table_that_is_stored_twice_is_still_one_table(tmp_path):
    base = write_checkpoint(tmp_path / "base", "qwen3", num_hidden_layers=1)
    edit_tensors(base, {"lm_head.weight": np.copy(tensors_of(base)["model.embed_tokens.weight"])})
    expected = train(base, tmp_path / "lora", target_modules=["lm_head"])
    assert snr(expected, Reference(adapted(base, tmp_path / "lora")).logits(IDS)) > 100
