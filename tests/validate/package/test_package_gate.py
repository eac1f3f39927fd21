"""`gate PACKAGE` passes a sound package, and finds each planted fault."""

import json
import shutil

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from sparkport.export.genai.tokenizer import write_tokenizer
from sparkport.runtime.language import tokenizer as text
from sparkport.validate.gate.checks.genai_tokenizer import check_tokenizer
from sparkport.validate.gate.genai.running import start_genai
from sparkport.validate.held_out import HELD_OUT_TEXTS
from tests.bundles import contents
from tests.validate.faults import edit_json, rehash, without_stage

slow = pytest.mark.slow


@pytest.fixture
def package(cpu_package, tmp_path):
    return shutil.copytree(cpu_package, tmp_path / "package")


def failed(run):
    return {check["name"] for check in run.json["checks"] if not check["passed"]}


def no_refusals(folder):
    for file in folder.glob("prepare_*.onnx"):
        model = onnx.load(file, load_external_data=False)
        tables = {node.input[0] for node in model.graph.node if "new generator" in node.name}
        for tensor in model.graph.initializer:
            if tensor.name in tables:
                tensor.CopyFrom(onnx.numpy_helper.from_array(np.zeros(2, np.int64), tensor.name))
        file.write_bytes(model.SerializeToString())


def other_merges(folder):
    edit_json(folder / "tokenizer.json", lambda data: data["model"]["merges"].pop(0))


def other_template(folder):
    edit_json(folder / "tokenizer_config.json", lambda data: data.update(chat_template=data["chat_template"] + " "))


def without_clients_stage(name):
    def switch_off(config):
        config["model"]["decoder"]["pipeline"][0][f"client.{name}"].update(run_on_prompt=False, run_on_token_gen=False)

    return lambda folder: edit_json(folder / "client_config_48.json", switch_off)


def samples(folder):
    edit_json(
        folder / "genai_config.json",
        lambda c: c["search"].update(do_sample=True, temperature=9.0, top_k=50, random_seed=1),
    )


def test_a_sound_package_passes_and_its_readme_says_so(cli, package):
    run = cli("gate", package, "--json")
    names = ["files", "real_weights", "config", "bundle", "refusals", "tokenizer", "template", "logits", "tokens"]
    names += ["second_turn", "full_context", "rewinding", "speculation"]
    assert (run.status, [check["name"] for check in run.json["checks"]]) == (0, names), run.out
    assert json.loads((package / "validation.json").read_text()) == run.json
    page = (package / "README.md").read_text()
    assert "| gate, of this package | Passed." in page and "| gated with | onnxruntime-genai 0." in page


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        pytest.param(without_stage("store_decode"), {"second_turn", "full_context"}, marks=slow),
        pytest.param(without_stage("pick"), {"genai"}, marks=slow),
        pytest.param(no_refusals, {"refusals"}, marks=slow),
        pytest.param(other_merges, {"tokenizer"}, marks=slow),
        pytest.param(other_template, {"template"}, marks=slow),
        pytest.param(without_clients_stage("recall_prefill"), {"rewinding"}, marks=slow),
        pytest.param(without_clients_stage("store_draft"), {"rewinding", "speculation"}, marks=slow),
        pytest.param(samples, {"tokens"}, marks=slow),
    ],
)
def test_a_planted_fault_fails(cli, package, fault, found):
    fault(package)
    rehash(package)
    run = cli("gate", package, "--json")
    assert run.status == 1 and found <= failed(run), run.out
    assert "| gate, of this package | Failed." in (package / "README.md").read_text()


def test_a_changed_or_missing_file_fails(cli, package):
    (package / "host.data").write_bytes(b"")
    (package / "pick.onnx").unlink()
    [check] = cli("gate", package, "--json").json["checks"]
    assert not check["passed"] and "host.data" in check["detail"] and "pick.onnx is missing" in check["detail"]


def test_it_needs_its_own_bundle_or_a_reference(cli, package, w4_bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("SPARKPORT_CACHE", str(tmp_path / "cache"))
    assert cli("gate", package).refused("--source", "--reference")
    assert cli("gate", package, "--source", w4_bundle).refused("not the bundle")
    assert cli("gate", package, "--backend", "adb://phone").refused("--backend cpu or qnn")


@pytest.fixture(scope="module")
def saved(cli, w8_bundle, tmp_path_factory):
    file = tmp_path_factory.mktemp("saved") / "reference.safetensors"
    cli("gate", shutil.copytree(w8_bundle, file.parent / "bundle"), "--windows", 1, "--save-reference", file)
    return file


@slow
def test_a_saved_reference_does_without_the_bundle(cli, package, saved, monkeypatch, tmp_path):
    monkeypatch.setenv("SPARKPORT_CACHE", str(tmp_path / "cache"))
    run = cli("gate", package, "--reference", saved, "--json")
    assert (run.status, run.json["not_checked"]) == (0, []) and "full_context" in run.out, run.out
    without_stage("store_decode")(package)
    rehash(package)
    assert {"logits", "second_turn", "full_context"} <= failed(cli("gate", package, "--reference", saved, "--json"))


@slow
def test_a_chips_package_has_its_weights_once_and_says_what_the_emulator_did_not_run(
    cli, make, w8_bundle, emulator, tmp_path_factory
):
    package = make("package", w8_bundle, "--soc", "8elite")
    assert len(list(package.glob("*_qnn.bin"))) == 2 and [file.name for file in package.glob("*.data")] == ["host.data"]
    assert not any(str(tmp_path_factory.getbasetemp()).encode() in data for data in contents(package).values())
    run = cli("gate", package, "--backend", "qnn", "--json")
    assert (run.status, run.json["where"], run.json["soc"]) == (0, "emulated", "8elite"), run.out
    assert run.json["binaries"] == "inspected" and "binaries for 8elite" in run.json["not_checked"][0]
    assert cli("gate", package, "--soc", "8gen3").refused("is for 8elite")


@slow
def test_unshared_binaries_run_themselves_and_a_swapped_one_fails(cli, make, passed_bundle, emulator):
    package = make("package", passed_bundle, "--soc", "8gen3", "--no-share-weights")
    run = cli("gate", package, "--backend", "qnn", "--json")
    assert (run.status, run.json["binaries"]) == (0, "run") and run.json["emulator"], run.out
    shutil.copyfile(package / "head_decode_qnn.bin", package / "layers_0_4_decode_qnn.bin")
    rehash(package)
    assert failed(cli("gate", package, "--json")) == {"binaries"}


@slow
@pytest.mark.parametrize("space", ["never", "first", "after every special token"])
def test_genai_reads_a_sentencepiece_tokenizer_as_the_tokenizers_library_does(package, space):
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.Metaspace()]
    )
    trainer = trainers.BpeTrainer(vocab_size=1500, limit_alphabet=90, special_tokens=specials, show_progress=False)
    tokenizer.train([str(file) for file in HELD_OUT_TEXTS.glob("*.txt")], trainer)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps[:-1] if space == "never" else steps)
    if space in ("never", "first"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=space, split=False)
    else:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    content = json.loads(tokenizer.to_str())
    del content["added_tokens"][3:]
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }}{{ eos_token }}{% endfor %}"
    ours = text.Tokenizer(json.dumps(content), text.ChatFormat(template=template, bos=1, eos=2))
    write_tokenizer(ours, package)
    check = check_tokenizer(start_genai(package, on_qnn=False), ours)
    assert check.passed, check.detail


@slow
def test_a_package_of_a_bundle_without_a_verdict_is_compared_with_fp32(cli, make, short_bundle, clipped_bundle):
    sound, clipped = (
        cli("gate", make("package", bundle, "--cpu"), "--json") for bundle in (short_bundle, clipped_bundle)
    )
    assert (sound.status, sound.json["not_checked"]) == (0, ["In the bundle's gate: The chat cases."])
    assert (clipped.status, failed(clipped)) == (1, {"bundle"}) and "failed on accuracy" in clipped.out


@slow
def test_a_reference_without_the_tokenizer_says_so(cli, package, w8_bundle, monkeypatch, tmp_path):
    cli("eval", w8_bundle, "--windows", 1, "--save-reference", tmp_path / "saved")
    monkeypatch.setenv("SPARKPORT_CACHE", str(tmp_path / "cache"))
    assert "Not checked: The tokenizer" in cli("gate", package, "--reference", tmp_path / "saved").out
