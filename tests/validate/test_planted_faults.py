"""Seeded faults with matching hashes. Each planter gives the check that must fail, and what it must say."""

import json
import random
import shutil
from functools import partial

import numpy as np
import pytest

from sparkport import api
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import file_sha256
from sparkport.runtime.npu.fingerprints import BINARY_HASH
from sparkport.runtime.npu.loaders import finish_loader, read_loader
from sparkport.validate.gate import runner
from sparkport.validate.gate.checks.graphs import Allowance, sampled_positions
from sparkport.validate.gate.subjects import Subject
from tests.validate.faults import (
    copy,
    edit_graphs,
    edit_json,
    edit_table,
    edit_tokenizer,
    flip_byte,
    garble,
    ignore_tree,
    rehash,
    reseal,
    without_stage,
)


def positions(folder, rng):
    key = rng.choice(list(Bundle(folder).keys.values()))
    first = rng.randrange(1, key.context)
    last = rng.choice([rng.randrange(first, key.context), key.context - 1])
    edit_graphs(folder, garble("x", first, last), [key.name])
    return "graphs", key.name, first


def cache_writes(folder, rng):
    key = rng.choice([key for key in Bundle(folder).keys.values() if key.role != "prefill"])
    edit_graphs(folder, garble(f"{rng.choice('kv')}_new_{rng.randrange(4)}"), [key.name])
    return "graphs", key.name, None


def cache_reads(folder, rng):
    key = rng.choice(list(Bundle(folder).keys.values()))
    edit_graphs(folder, garble(f"{rng.choice('kv')}_cache_{rng.randrange(4)}"), [key.name])
    return "graphs", key.name, None


def head(folder, rng):
    name = rng.choice(list(Bundle(folder).keys))
    edit_graphs(folder, garble(rng.choice(["x", "logits"])), [name], part=-1)
    return "graphs", name, None


def tree(folder, rng):
    edit_graphs(folder, ignore_tree, ["draft"])
    return "graphs", "draft is wrong on a tree", None


def unrunnable(folder, rng):
    def edit(graph):
        node = rng.choice([node for node in graph.node if node.op_type == "MatMul"])
        if rng.random() < 0.5:
            node.op_type = "NoSuchOp"
        else:
            node.input[1] = node.input[0]

    edit_graphs(folder, edit, [rng.choice(list(Bundle(folder).keys))])
    return "loads", "onnxruntime could not", None


def table(folder, rng):
    bundle = Bundle(folder)
    part = rng.randrange(len(bundle.manifest.slices))
    name = rng.choice(sorted(bundle.tables(bundle.manifest.slices[part])))

    def change(values):
        values.flat[rng.randrange(values.size)] += 0.2 * np.linalg.norm(values)
        return values

    edit_table(folder, part, name, change)
    return "tables", "rotates or scales" if name.startswith("basis") else "first token", None


def embedding(folder, rng):
    rows = np.memmap(folder / "embedding.bin", np.uint16, "r+").reshape(300, -1)
    rows[rng.randrange(300)] ^= 0x8000
    rows.flush()
    reseal(folder)
    return "source_tensors", "embedding", None


def first_token(folder, rng):
    reseal(folder, first_token=rng.randrange(1, 300))
    return "tables", "first_k", None


def token_ids(folder, rng):
    def swap(data):
        vocabulary = data["model"]["vocab"]
        a, b = rng.sample([token for token, number in vocabulary.items() if 2 < number < 259], 2)
        vocabulary[a], vocabulary[b] = vocabulary[b], vocabulary[a]

    edit_tokenizer(folder, swap)
    return "tokenizer", "vocabulary", None


def merges(folder, rng):
    edit_tokenizer(folder, lambda data: data["model"]["merges"].pop(rng.randrange(len(data["model"]["merges"]))))
    return "tokenizer", "merges", None


def chat_format(folder, rng):
    chat = Bundle(folder).manifest.chat
    changes = {
        "stop tokens": {"stop": rng.choice([(), (rng.randrange(2, 300),), (*chat.stop, rng.randrange(2, 300))])},
        "chat template": {"template": chat.template.replace("Help.", rng.choice(["Help. ", "{{ oops"]))},
        "special tokens": {rng.choice(["bos", "eos"]): rng.randrange(2, 300)},
    }
    name = rng.choice(list(changes))
    reseal(folder, chat=chat.replace(**changes[name]))
    return "tokenizer", name, None


def binary(folder, rng):
    path = folder / rng.choice(Bundle(folder).manifest.binaries).file
    data = np.memmap(path, np.uint8, "r+")
    data[rng.choice([slice(None), rng.randrange(len(data))])] ^= 1
    data.flush()
    reseal(folder)
    return "binaries", path.name, None


RUN = [positions, cache_writes, cache_reads, head, embedding, unrunnable]
READ = [table, first_token, token_ids, merges, chat_format]
QUICK = [(positions, 0), (tree, 0), (unrunnable, 0), *((plant, seed) for plant in READ for seed in range(4))]
SLOW = [pytest.param(plant, seed, marks=pytest.mark.slow) for plant in RUN for seed in range(1, 5)]


@pytest.fixture(scope="module")
def gate(w8_bundle, tmp_path_factory):
    """The model is random, so it answers no case. All else passes."""
    folder = tmp_path_factory.mktemp("gate")
    (folder / "cases").write_text(json.dumps({"prompt": "Hi", "expect": "Paris", "max_tokens": 1}))
    healthy = api.gate(
        copy(w8_bundle, folder), cases=folder / "cases", windows=2, save_reference=folder / "saved", emulator=False
    )
    assert [check.name for check in healthy.checks if not check.passed] == ["chat"]
    return partial(api.gate, cases=folder / "cases", reference=folder / "saved", emulator=False)


def caught(result, name, says, position):
    [check] = [check for check in result.checks if check.name == name]
    assert not check.passed and says in check.detail and not result.complete, check.detail
    if position is not None:
        [row] = [row for row in result.graphs if row.fault]
        assert (row.graph, row.fault.first) == (says, position) and str(position) in check.detail
    return True


@pytest.mark.parametrize(("plant", "seed"), QUICK + SLOW)
def test_a_planted_fault_fails(gate, w8_bundle, tmp_path, plant, seed):
    folder = copy(w8_bundle, tmp_path)
    wanted = plant(folder, random.Random(f"{plant.__name__} {seed}"))
    assert caught(gate(folder), *wanted)


@pytest.fixture(scope="module")
def compiled(w8_bundle, emulator, tmp_path_factory):
    folder = copy(w8_bundle, tmp_path_factory.mktemp("compiled"))
    api.compile(folder, soc="8elite")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "seed"), [("cpu", 0), ("qnn", 1), ("qnn", 2)])
def test_a_planted_fault_in_a_binary_fails(gate, compiled, tmp_path, backend, seed):
    folder = copy(compiled, tmp_path)
    wanted = binary(folder, random.Random(seed))
    assert caught(gate(folder, backend=backend), *wanted)


@pytest.mark.slow
def test_it_says_whether_the_binaries_were_run(gate, compiled, build_short, tmp_path):
    shared = gate(copy(compiled, tmp_path))
    assert shared.binaries == "inspected" and "Running the binaries for 8elite" in shared.not_checked[0]
    # The emulator loads those that share no weights, as an older chip's.
    folder, cases = copy(build_short("--kv-bits", 8), tmp_path / "unshared"), tmp_path / "cases"
    cases.write_text(json.dumps({"prompt": "Hi", "expect": "Paris", "max_tokens": 1}))
    api.compile(folder, soc="8gen1")
    unshared = api.gate(folder, backend="qnn", cases=cases, windows=1)
    assert (unshared.binaries, unshared.not_checked) == ("run", [])
    assert [check.passed for check in unshared.checks if check.name in ("binaries", "graphs")] == [True, True]


def stop_tokens(folder, rng, _):
    wrong = rng.choice([[], [rng.randrange(2, 300)], [1, rng.randrange(2, 300)]])
    edit_json(folder / "genai_config.json", lambda config: config["model"].update(eos_token_id=wrong))
    if rng.random() < 0.5:
        edit_json(folder / "sparkport_package.json", lambda record: record["chat"].update(stop=wrong))
    return "config", "stops at the tokens", None


def provider(folder, rng, _):
    def change(config):
        stages = config["model"]["decoder"]["pipeline"][0].values()
        options = rng.choice([x["session_options"] for x in stages if "provider_options" in x["session_options"]])
        qnn = options["provider_options"][0]["qnn"]
        options["provider_options"] = rng.choice([[], [{"npu": qnn}], [{"qnn": qnn | {"soc_model": "57"}}]])

    edit_json(folder / "genai_config.json", change)
    return "config", "genai_config.json: ", None


def other_binary(folder, rng, _):
    """Its loaders are made to hold its hash, or none, so that only compiling again can tell."""
    flip_byte(path := rng.choice(sorted(folder.glob("*_qnn.bin"))))
    for file in folder.glob("*.onnx"):
        if (loader := read_loader(file)) and loader.binary == path.name:
            finish_loader(file, {BINARY_HASH: file_sha256(path)})
    return "binaries", "not what its graphs compile to", None


def failed_bundle(folder, rng, flags):
    flags["source"] = bundle = copy(flags["source"], folder.parent)
    shutil.copyfile(flags["gated"] / "validation.json", bundle / "validation.json")
    return "bundle", "The gate failed on chat", None


def failed_when_packaged(folder, rng, flags):
    flags["source"] = None
    verdict = {"passed": False, "summary": "Failed. The gate failed on accuracy, on the CPU."}
    edit_json(folder / "sparkport_package.json", lambda record: record.update(bundle_verdict=verdict))
    return "bundle", "failed on accuracy", None


def own_tokenizer(folder, rng, flags):
    flags["source"] = None
    edit_json(folder / "tokenizer.json", lambda data: data["model"]["merges"].pop(rng.randrange(20)))
    return "tokenizer", "differs from the source's in its merges", None


def host_stage(folder, rng, _):
    without_stage("store_decode")(folder)
    return rng.choice(["second_turn", "full_context"]), "from the bundle", None


FOR_A_CHIP = [provider, other_binary]
IN_GENAI = [failed_bundle, failed_when_packaged, own_tokenizer, host_stage, other_binary]
PACKAGED = [
    *((plant, seed) for plant in (stop_tokens, provider) for seed in range(4)),
    *(pytest.param(plant, seed, marks=[pytest.mark.slow] * seed) for plant in IN_GENAI for seed in range(2)),
]


@pytest.fixture(scope="module")
def chip_package(make, passed_bundle, emulator):
    return make("package", passed_bundle, "--soc", "8elite")


@pytest.mark.parametrize(("plant", "seed"), PACKAGED)
def test_a_planted_fault_in_a_package_fails(request, gate, passed_bundle, tmp_path, monkeypatch, plant, seed):
    sound = request.getfixturevalue("chip_package" if plant in FOR_A_CHIP else "cpu_package")
    folder, flags = shutil.copytree(sound, tmp_path / "package"), {"source": passed_bundle}
    flags["gated"] = gate.keywords["reference"].with_name("bundle")  # it failed, since it answers no case
    wanted = plant(folder, random.Random(f"{plant.__name__} {seed}"), flags)
    rehash(folder)
    reference = None if flags["source"] else gate.keywords["reference"]
    if reference:
        monkeypatch.setenv("SPARKPORT_CACHE", str(tmp_path / "another machine"))
    assert caught(api.gate(folder, source=flags["source"], reference=reference, emulator=False), *wanted)


def test_a_package_that_is_replaced_while_the_gate_runs_gets_no_verdict(cpu_package, w4_bundle, tmp_path, monkeypatch):
    folder = shutil.copytree(cpu_package, tmp_path / "package")

    def replace_it(subject: Subject):
        api.package(w4_bundle, cpu=True, out=folder)
        return []

    monkeypatch.setattr(runner, "CHECKS", [runner.CHECKS[0], replace_it])
    with pytest.raises(SparkportError, match="changed while the gate ran"):
        api.gate(folder)
    assert api.info(folder).verdict.status == "not gated" and "w4a16" in (folder / "README.md").read_text()


def test_a_graph_that_is_no_graph_fails(gate, w8_bundle, tmp_path):
    folder = copy(w8_bundle, tmp_path)
    (folder / "head_draft.onnx").write_bytes(b"\xff" * (folder / "head_draft.onnx").stat().st_size)
    assert caught(gate(reseal(folder)), "loads", "head_draft.onnx", None)


@pytest.mark.parametrize("context", [1000, 4096, 32768])
def test_a_long_context_is_sampled_at_its_start_wrap_and_end(w8_bundle, context):
    bundle = Bundle(w8_bundle)
    bundle.spec = bundle.spec.replace(window=300)
    decode, prefill = (bundle.keys[name]._replace(context=context) for name in ("decode", "prefill"))
    taken = sampled_positions(bundle, CpuBackend(), decode, prefill)
    assert taken[:6].all() and taken[297:303].all() and taken[-2:].all() and taken.sum() < 600
    assert np.diff(taken.nonzero()[0]).max() <= context / 32 + 1


def test_one_bad_token_is_allowed_and_a_stretch_is_not():
    allowance, places, kl = Allowance(kl=0.01, spare=64), np.arange(100, 300), np.full(200, 0.002)
    kl[10] = 0.5
    assert allowance.first_excess(places, kl) is None
    kl[120:150] = 0.05
    assert allowance.first_excess(places, kl).place() == "positions 220 to 249"
    kl[3] = np.nan
    assert allowance.first_excess(places, kl).first == 103
