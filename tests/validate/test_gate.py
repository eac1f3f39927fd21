import json
import re
import shutil
from datetime import datetime
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sparkport import api
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.language import template
from sparkport.validate.gate import runner
from sparkport.validate.gate.cases import Case, built_in_cases, case_tokens, read_cases
from sparkport.validate.gate.checks.chat import chat_check
from sparkport.validate.gate.checks.probe import check_probe, check_reload
from sparkport.validate.gate.checks.source_tensors import check_source_tensors, source_digests
from sparkport.validate.gate.checks.weights import check_quantised_weights
from sparkport.validate.gate.replies import Reply, follow_on_device, judge, replies_on
from sparkport.validate.gate.subjects import Subject
from sparkport.validate.gate.verdict import read_verdict
from tests.models.editing import edit_json
from tests.tiny import SHARED, SMOL, TEMPLATE, needs_shared, write_checkpoint
from tests.validate.faults import copy, flip_byte, reseal, scale_tensor

SHORT = ("--windows", 2, "--no-emulator")


def failed(result):
    return [check["name"] for check in result["checks"] if not check["passed"]]


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A model that answers `a</think>7` and stops: its layers add little, and its head maps a token to the next."""
    folder = write_checkpoint(tmp_path_factory.mktemp("talker"), num_hidden_layers=1, tie_word_embeddings=False)
    tensors, tokenizer = load_file(folder / "model.safetensors"), open_checkpoint(folder).tokenizer()
    table = tensors["model.embedding.weight"].astype(np.float32)
    head = np.roll(table, 1, axis=0)
    chain = [*tokenizer.encode("<think>a</think>7"), tokenizer.chat.eos]
    head[chain[1:]] = 2 * table[chain[:-1]]
    tensors |= {"model.embedding.weight": 8 * table, "lm_head.weight": head}
    save_file(
        {name: values.astype(ml_dtypes.bfloat16) for name, values in tensors.items()}, folder / "model.safetensors"
    )
    return folder


@pytest.fixture(scope="module")
def build_talker(make, talker):
    shape = ("--context", 48, "--chunk", 16, "--draft", 0)
    return lambda *flags: make("build", "--model", talker, "--quick", "--calibration-tokens", 512, *shape, *flags)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    path = tmp_path_factory.mktemp("cases") / "cases.json"
    path.write_text(json.dumps([{"prompt": "3+4?", "expect": "^7$"}, {"prompt": "4+4?", "expect": "8"}]))
    return path


@pytest.fixture(scope="module")
def gated(cli, build_talker, cases):
    bundle = build_talker()
    run = cli("gate", bundle, "--cases", cases, "--windows", 2, "--save-reference", bundle.parent / "reference")
    assert run.status == 0, run.out + run.err
    return bundle


def test_a_sound_bundle_passes(gated):
    result = json.loads((gated / "validation.json").read_text())
    assert (result["complete"], result["bundle_sha256"], result["where"]) == (True, Bundle(gated).sha256, "cpu")
    names = "files tokenizer real_weights quantised_weights source_tensors tables probe reload emulator accuracy graphs"
    assert [check["name"] for check in result["checks"]] == [*names.split(), "chat"]
    assert (result["binaries"], result["not_checked"]) == ("none", [])
    right, excused = result["cases"]
    assert (right["output"], right["final_answer"], right["output_tokens"]) == ("a</think>7", "7", 4)
    assert right["matched_expected"] and right["finished_by_eos"] and right["peak_memory_bytes"] > 1 << 20
    assert (excused["status"], excused["matched_expected"]) == ("reference_wrong", False)


def test_a_sound_bundle_of_4_bits_passes(cli, build_talker, cases):
    run = cli("gate", build_talker("--recipe", "w4a16", "--draft", 4), "--cases", cases, *SHORT)
    assert run.status == 0, run.out


def test_a_saved_reference_stands_for_the_source(cli, gated, cases, tmp_path):
    bundle = copy(gated, tmp_path)
    reseal(bundle, source=Bundle(bundle).manifest.source.replace(model=str(tmp_path / "gone")))
    assert cli("gate", bundle, "--cases", cases).refused("--model")
    result = cli("gate", bundle, "--cases", cases, "--reference", gated.parent / "reference", "--json").json
    assert result["complete"] and [row["status"] for row in result["cases"]] == ["passed", "reference_wrong"]
    first = json.loads((gated / "validation.json").read_text())
    assert (result["checks"], result["graphs"], result["not_checked"]) == (first["checks"], first["graphs"], [])


def test_a_file_from_eval_checks_what_it_can_and_says_the_rest(cli, gated, cases, tmp_path):
    bundle = copy(gated, tmp_path)
    assert cli("eval", bundle, "--window-tokens", 20, "--save-reference", tmp_path / "eval.ref").status == 0
    reseal(bundle, source=Bundle(bundle).manifest.source.replace(model=str(tmp_path / "gone")))
    limits = ("--max-kl", 0.5, "--min-top1", 0.25)
    run = cli("gate", bundle, "--cases", cases, "--reference", tmp_path / "eval.ref", *limits, "--no-emulator")
    for lacking in ("The tokenizer", "The tensors that must", "Positions from 20 on", "Whether the NPU"):
        assert f"Not checked: {lacking}" in run.out
    assert "(at most 0.5)" in run.out and "(at least 25%)" in run.out and "from prefill" in run.out
    assert "on cpu\n" in run.out and "was not available to compare with" in run.out and run.status == 1


def test_the_verdict_holds_until_the_bundle_changes(gated, tmp_path):
    verdict = read_verdict(gated, Bundle(gated).sha256)
    assert (verdict.status, verdict.reason) == ("passed", "All 12 checks passed on the CPU.")
    assert read_verdict(gated, "another").status == "out of date"
    assert read_verdict(tmp_path, "any").status == "not gated"


def test_a_case_may_be_a_whole_conversation(gated, talker, tmp_path):
    import transformers

    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 3}}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    messages = [
        {"role": "user", "content": "3+4?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "7"},
    ]
    (tmp_path / "cases").write_text(json.dumps({"system": "Add.", "messages": messages, "tools": tools, "expect": "7"}))
    [case] = read_cases(tmp_path / "cases")
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    ours = Bundle(gated).tokenizer
    ours.chat = ours.chat.replace(template=template)
    theirs = transformers.AutoTokenizer.from_pretrained(talker).apply_chat_template(
        [{"role": "system", "content": "Add."}, *messages], tools=tools, chat_template=template, return_dict=False
    )
    assert case_tokens(ours, case) == theirs
    assert case.question == "system: Add.\nuser: 3+4?\nassistant: (calls a tool)\ntool: 7"


def test_one_changed_byte_in_any_file_fails(cli, gated, tmp_path):
    for number, name in enumerate(Bundle(gated).manifest.files):
        bundle = copy(gated, tmp_path / str(number))
        flip_byte(bundle / name)
        run = cli("gate", bundle)
        assert run.status == 1 and name in run.out
        assert not json.loads((bundle / "validation.json").read_text())["complete"]


def test_a_missing_file_takes_back_an_earlier_pass(cli, gated, tmp_path):
    bundle = copy(gated, tmp_path)
    (bundle / "head.data").unlink()
    assert cli("gate", bundle).status == 1
    assert failed(json.loads((bundle / "validation.json").read_text())) == ["files"]


def test_a_ruinous_recipe_fails(cli, build_talker, cases, tmp_path):
    (tmp_path / "ruin.toml").write_text('base = "w8a16"\n[[override]]\nstages = "logits"\nheadroom = 0.02\n')
    run = cli("gate", build_talker("--recipe", tmp_path / "ruin.toml"), "--cases", cases, *SHORT, "--json")
    assert (run.status, run.json["complete"], failed(run.json)) == (1, False, ["accuracy", "graphs", "chat"])
    assert (run.json["cases"][0]["reference_output"], run.json["cases"][0]["status"]) == ("a</think>7", "failed")


def test_random_weights_never_pass(cli, make, talker):
    bundle = make("build", "--config", talker / "config.json", "--recipe", "fp32", "--context", 16, "--chunk", 8)
    run = cli("gate", bundle, *SHORT, "--json")
    assert (run.status, run.json["random_weights"], failed(run.json)) == (1, True, ["real_weights", "chat"])


def test_changes_that_the_hashes_were_made_to_fit(gated, fp32_bundle, talker, checkpoint, tmp_path):
    def source_check(folder, source):
        return check_source_tensors(Bundle(folder), list(source_digests(Bundle(folder), open_checkpoint(source))))

    bundle = copy(gated, tmp_path)
    flip_byte(bundle / "embedding.bin")
    assert source_check(reseal(bundle), talker).detail == "embedding.weight differs from the source's."
    assert source_check(fp32_bundle, checkpoint).passed
    floats = scale_tensor(copy(fp32_bundle, tmp_path / "floats"), "layer2.up_proj.weight", 1.000001)
    assert source_check(floats, checkpoint).detail == "layer2.up_proj.weight differs from the source's."

    slices = json.loads((bundle / "manifest.json").read_text())["slices"]
    slices[0]["quantised_weights"]["layer0.up_proj.weight"]["bits"] = 4
    slices[0]["encodings"]["layer0.hidden"]["scale"] *= 2
    edit_json(bundle / "manifest.json", slices=slices)
    check = check_quantised_weights(Bundle(bundle))
    assert not check.passed and "layer0.up_proj.weight is" in check.detail and "scale of layer0.hidden" in check.detail


def test_the_probe_and_the_reload_can_fail(gated):
    varied = np.arange(12, dtype=np.float32).reshape(3, 4)
    broken = [varied * np.nan, varied * 0, varied[:, :1] + varied * 0, varied[:1] + varied * 0]
    assert [check_probe(logits).passed for logits in (varied, *broken)] == [True, False, False, False, False]
    assert check_reload(varied, gated, "cpu").detail == "A fresh process gets different logits."


@pytest.mark.parametrize(
    ("ours", "theirs", "context", "status", "says"),
    [
        ("x</think>7<|end|>", "x</think>9<|end|>", 99, "passed", "Right"),
        ("7</think>9<|end|>", "x</think>7<|end|>", 99, "failed", "does not match"),
        ("7<|end|>", "x</think>7<|end|>", 99, "failed", "does not match"),
        ("x</think>777", "x</think>7<|end|>", 99, "failed", "No stop token"),
        ("x</think>9<|end|>", "x</think>9<|end|>", 99, "reference_wrong", "wrong too"),
        ("x</think>9<|end|>", None, 99, "failed", "not available"),
        ("x</think>7", "x</think>9<|end|>", 9, "failed", "Ran out of context"),
        ("", None, 3, "failed", "Ran out of context"),
    ],
)
def test_how_a_case_is_judged(gated, ours, theirs, context, status, says):
    tokenizer = Bundle(gated).tokenizer
    case = Case(prompt="?", expect="7", max_tokens=5)
    reply = Reply(case, case_tokens(tokenizer, case), "cpu", tokenizer.encode(ours))
    row = judge(reply, tokenizer, context, lambda *_: theirs and tokenizer.encode(theirs))
    assert row.status == status and says in row.detail
    assert chat_check([row]).passed == (status == "passed")


def test_a_device_that_takes_batches_is_checked_token_by_token(gated, tmp_path):
    bundle = Bundle(gated)
    replies = replies_on(bundle, CpuBackend(), [Case(prompt="3+4?", expect="7")] * 2)
    replies[1].tokens[2] += 1
    follow_on_device(bundle, CpuBackend(), replies)
    assert [reply.device_differs_at for reply in replies] == [None, 2]
    assert judge(replies[1], bundle.tokenizer, 48, lambda reply, _: reply.tokens).status == "failed"


@pytest.mark.parametrize("context", [256, 1024, 8192])
def test_the_built_in_cases(gated, context):
    tokenizer = Bundle(gated).tokenizer
    _, product, equation, code_word = built_in_cases(tokenizer, context)
    assert 0.6 * context < len(case_tokens(tokenizer, code_word)) <= context - min(512, context // 4)
    answers = {
        product: (["391", "17 * 23 = **391**."], ["3910", "1391", "391 or 392"]),
        equation: (["8", "x = 8.0."], ["18", "-8", "0.8", "8.5", "3 * 8 + 7 = 31, so x = 24"]),
        code_word: (["Walnut.", "Not COBALT but WALNUT"], ["COBALT", "WALNUT, no: COBALT"]),
    }
    for case, (right, wrong) in answers.items():
        assert [answer for answer in right + wrong if re.search(case.expect, answer)] == right


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_case_files_as_people_save_them(cases, tmp_path, encoding):
    lines = "\r\n".join(map(json.dumps, json.loads(cases.read_text()))) + "\r\n\r\n"
    (tmp_path / "cases.jsonl").write_bytes(lines.encode(encoding))
    assert read_cases(tmp_path / "cases.jsonl") == read_cases(cases)


def test_bad_input_leaves_the_verdict_alone(cli, gated, talker, tmp_path):
    before = (gated / "validation.json").read_bytes()
    files = {"[]": "no cases", "{": "JSON", '{"prompt": "a"}': "expect", '{"prompt": "a", "expect": "("}': "regular"}
    files |= {
        '{"prompt": "a", "expect": "a*"}': "empty answer",
        r'{"prompt": "a", "expect": "\b391\b"}': r"write \\b",
        r'{"prompt": "a \frac", "expect": "a"}': r"write \\f",
        '{"prompt": "a", "expect": "a"}\n' + r'{"prompt": "a", "expect": "\d"}': "line 2",
        '{"expect": "a"}': '"prompt" or "messages"',
        '{"messages": ["a"], "expect": "a"}': "a message is an object",
        '{"messages": [{"role": "assistant", "content": "a"}], "expect": "a"}': "nothing to answer",
    }
    for text, says in files.items():
        (tmp_path / "cases.json").write_text(text)
        assert cli("gate", gated, "--cases", tmp_path / "cases.json").refused(says)
    assert cli("gate", gated, "--text", tmp_path / "gone.txt").refused("gone.txt")
    assert cli("gate", gated, "--min-top1", 95).refused("0.95")
    assert cli("gate", gated, "--max-kl", "nan").refused("max_kl")
    assert cli("gate", gated, "--save-reference", gated / "head.data").refused("file of the bundle")
    assert cli("gate", gated, "--text", tmp_path / "cases.json", "--save-reference", tmp_path / "cases.json").refused(
        "input"
    )
    assert cli("gate", tmp_path).refused("not a bundle")
    assert cli("gate", talker).refused("--source")
    assert cli("gate", talker, "--source", talker).refused("MLX")
    assert (gated / "validation.json").read_bytes() == before and not list(tmp_path.glob("validation*"))


@pytest.fixture(scope="module")
def packed(talker, tmp_path_factory):
    pytest.importorskip("compressed_tensors")
    from tests.models.writers import write_compressed

    folder, scheme = tmp_path_factory.mktemp("packed") / "w4", {"num_bits": 4, "strategy": "group", "group_size": 32}
    write_compressed(talker, folder, [(["Linear"], scheme, "pack-quantized")], ["re:.*g_proj", "lm_head"])
    return folder


@pytest.mark.slow
def test_a_packed_checkpoint_passes(cli, packed, talker, cases):
    run = cli("gate", packed, "--source", talker, "--cases", cases, "--json")
    names = [check["name"] for check in run.json["checks"]]
    assert names == ["packed_modules", "source_tensors", "probe", "reload", "chat"]
    assert run.status == 0 and json.loads((packed / "validation.json").read_text()) == run.json


def test_a_packed_checkpoint_of_another_source_fails(cli, packed, tmp_path):
    other = write_checkpoint(tmp_path / "other", num_hidden_layers=1, tie_word_embeddings=False)
    run = cli("gate", shutil.copytree(packed, tmp_path / "packed"), "--source", other, "--json")
    assert (run.status, run.json["complete"], failed(run.json)) == (1, False, ["source_tensors"])


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("recipe", ["w8a16", "w4a16"])
@pytest.mark.parametrize(("model", "context"), [(SHARED / "models/spark-tiny", 256), (SMOL, 1024)])
def test_real_models_pass(cli, make, model, context, recipe):
    flags = "--context", context, "--recipe", recipe, "--calibration-tokens", 8192
    run = cli("gate", make("build", "--model", model, *flags))
    assert run.status == 0, run.out


def test_a_template_that_prints_the_date_gives_the_same_gate_on_any_day(make, talker, cases, tmp_path, monkeypatch):
    source = shutil.copytree(talker, tmp_path / "source")
    (source / "chat_template.jinja").write_text(TEMPLATE.replace("Help.", "{{ strftime_now('%d %B') }}"))
    bundle, results = make("build", "--model", source, "--recipe", "fp16", "--context", 48, "--chunk", 16), []
    for today in (datetime(2031, 5, 1), datetime(2031, 9, 30)):
        monkeypatch.setattr(template, "datetime", SimpleNamespace(now=lambda today=today: today))
        assert today.strftime("%d %B") in Bundle(bundle).tokenizer.render_chat([{"role": "user", "content": "?"}])
        result = api.gate(bundle, cases=cases, windows=1, emulator=False)
        results.append((result.graphs, result.evaluation, result.cases[0].prompt_tokens))
    assert results[0] == results[1]


def test_a_bundle_that_is_replaced_while_the_gate_runs_gets_no_verdict(cli, gated, cases, tmp_path, monkeypatch):
    bundle = copy(gated, tmp_path)
    (bundle / "validation.json").unlink()

    def replace_it(subject: Subject):
        flip_byte(bundle / "head.data")
        reseal(bundle)
        return []

    monkeypatch.setattr(runner, "CHECKS", [runner.CHECKS[0], replace_it])
    assert cli("gate", bundle, "--cases", cases).refused("changed while the gate ran")
    assert not (bundle / "validation.json").exists()


@pytest.mark.slow
def test_a_bundle_that_was_cut_down_to_a_chip(cli, make, build_talker, cases, emulator, tmp_path, monkeypatch):
    whole = build_talker("--kv-bits", 8)
    cut, flags = make("package", whole, "--format", "bundle", "--soc", "8gen1"), ("--cases", cases, "--json")
    result = cli("gate", cut, *flags, "--windows", 1, "--save-reference", tmp_path / "saved").json
    assert result["complete"] and {row["depth"] for row in result["binary_files"]} == {"compared"}
    assert {row["soc"] for row in result["emulator"]} == {"8gen1"} and api.info(cut).verdict.status == "passed"

    monkeypatch.setenv("SPARKPORT_CACHE", str(tmp_path / "another machine"))
    assert cli("gate", cut, *flags).refused("cut down", "--source")
    alone = cli("gate", cut, *flags, "--backend", "qnn", "--reference", tmp_path / "saved").json
    assert (alone["complete"], alone["binaries"]) == (True, "run") and "left out" in alone["not_checked"][0]
    flip_byte(cut / Bundle(cut).manifest.binaries[0].file)
    assert failed(cli("gate", reseal(cut), *flags, "--source", whole).json) == ["binaries"]
