"""The gate on packed checkpoints of models that sparkport cannot export."""

import json
import shutil

import numpy as np
import pytest

from sparkport.validate.gate.packed.packing import Packing
from sparkport.validate.gate.packed.runners import differing_settings, runners_for
from tests.models.editing import IDS, edit_json, edit_tensors, snr, tensors_of
from tests.models.writers import write_compressed, write_mlx
from tests.tiny import write_tokenizer

INT4 = [(["Linear"], {"num_bits": 4, "strategy": "group", "group_size": 32}, "pack-quantized")]
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 320, "eos_token_id": 1}
QWEN = SIZES | {
    "num_key_value_heads": 1,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{kind}_head_dim": 32 for kind in ("key", "value")},
    **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "qwen3_5": {"text_config": QWEN | {"intermediate_size": 64}, "vision_config": TOWER},
    "qwen3_5_moe": {"text_config": QWEN | EXPERTS | {"shared_expert_intermediate_size": 64}, "vision_config": TOWER},
    "mixtral": SIZES | {"num_key_value_heads": 1, "intermediate_size": 64, "num_local_experts": 4},
    "llama": SIZES | {"intermediate_size": 64, "attention_bias": True, "tie_word_embeddings": True},
    "gpt2": SIZES | {"n_ctx": 1024, "bos_token_id": 0},
}


def write_source(folder, model_type):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(MODELS[model_type])))
    kind = (
        "ForImageTextToText" if "vision_config" in MODELS[model_type] else "" if model_type == "gpt2" else "ForCausalLM"
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{kind}").from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data += torch.randn_like(parameter) * (0.5 if "embed" in name or "wte" in name else 0.1)
    model.save_pretrained(folder, save_original_format=model_type != "qwen3_5_moe")  # it was published fused
    write_tokenizer(folder)
    if model_type.startswith("qwen"):
        saved = json.loads((folder / "config.json").read_text())
        edit_json(folder / "config.json", text_config=saved["text_config"] | {"full_attention_interval": 2})
    return folder


def our_logits(folder, source):
    packing = Packing(folder, source)
    runners = runners_for(packing)
    assert packing.check_packed_modules().problems == packing.check_other_tensors().problems == ()
    model, missing = runners.packed()
    assert (differing_settings(runners), missing) == ([], [])
    return model.logits(IDS)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    pytest.importorskip("mlx_lm")
    source = write_source(tmp_path_factory.mktemp("qwen") / "source", "qwen3_5_moe")  # not exported, so run whole
    write_mlx(source, source.with_name("mlx"))
    return source.with_name("mlx"), source


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODELS)
def test_an_mlx_checkpoint_runs_as_it_does_in_mlx(tmp_path, model_type):
    mx = pytest.importorskip("mlx.core")
    from mlx_lm.utils import load_model

    source = write_source(tmp_path / "source", model_type)
    write_mlx(source, tmp_path / "mlx")
    expected = np.array(load_model(tmp_path / "mlx")[0](mx.array([IDS])))[0]
    assert snr(expected, our_logits(tmp_path / "mlx", source)) > 70


def test_an_int4_checkpoint_runs_as_its_decoded_weights_do(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    source = write_source(tmp_path / "source", "qwen3_5")
    decoded = write_compressed(source, tmp_path / "int4", INT4, ["lm_head", "re:.*visual.*", "re:.*in_proj_[ab]"])
    plain = shutil.copytree(source, tmp_path / "plain")
    edit_tensors(plain, {name: decoded[name] for name in tensors_of(source)})
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(plain)(torch.tensor([IDS])).logits[0].numpy()
    assert snr(expected, our_logits(tmp_path / "int4", source)) > 100


@pytest.mark.slow
def test_the_whole_gate_runs_on_qwen3_5(cli, qwen, tmp_path):
    folder = shutil.copytree(qwen[0], tmp_path / "mlx")
    runners = runners_for(Packing(*qwen))
    prompt = runners.tokenizer.encode_chat([{"role": "user", "content": "Hi"}], thinking=False)
    said = runners.packed()[0].generate(prompt, 8, ())
    edit_json(folder / "generation_config.json", eos_token_id=said[-1])
    (tmp_path / "cases.json").write_text('[{"prompt": "Hi", "expect": "(?s).", "max_tokens": 8, "thinking": false}]')
    run = cli("gate", folder, "--source", qwen[1], "--cases", tmp_path / "cases.json", "--json")
    assert [check["name"] for check in run.json["checks"] if check["passed"]] == [
        *("packed_modules", "source_tensors", "probe", "reload", "chat")
    ]
    assert run.status == 0 and run.json["cases"][0]["reference_output"]


NORM = "language_model.model.norm.weight"


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda tensors: {NORM: tensors[NORM] - 1}, "norm.weight differs from the source"),
        (lambda tensors: {NORM: None}, "norm.weight is missing"),
        (lambda tensors: {"language_model.model.extra": tensors[NORM]}, "extra is not in the source"),
        (None, "differs from the source's in rms_norm_eps"),
    ],
)
def test_a_fault_in_qwen3_5_is_named(cli, qwen, tmp_path, damage, problem):
    folder = shutil.copytree(qwen[0], tmp_path / "mlx")
    if damage:
        edit_tensors(folder, damage(tensors_of(folder)))
    else:
        text_config = json.loads((folder / "config.json").read_text())["text_config"]
        edit_json(folder / "config.json", text_config=text_config | {"rms_norm_eps": 0.1})
    run = cli("gate", folder, "--source", qwen[1], "--json")
    assert run.status == 1 and problem in run.json["checks"][1]["detail"]


def test_a_trained_head_that_the_converter_dropped_fails(tmp_path):
    source = write_source(tmp_path / "source", "llama")
    write_compressed(source, tmp_path / "int4", INT4)
    edit_tensors(source, {"lm_head.weight": 2 * tensors_of(source)["model.embed_tokens.weight"]})
    assert "a head of its own" in Packing(tmp_path / "int4", source).check_other_tensors().problems[0]


def test_a_model_that_nothing_can_run_is_refused(cli, qwen, tmp_path):
    source = shutil.copytree(qwen[1], tmp_path / "source")
    edit_json(source / "config.json", model_type="unheard_of")
    assert cli("gate", qwen[0], "--source", source).refused("unheard_of", "transformers")
