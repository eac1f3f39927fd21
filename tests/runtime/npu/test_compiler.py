"""These run Qualcomm's real compiler and emulator."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import sparkport
from sparkport.export.builder import empty_graph
from sparkport.export.writer import save_graph
from sparkport.runtime.backends.qnn import QnnBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.errors import BackendError
from sparkport.runtime.npu.chips import CHIPS, EMULATED_CHIP, find_chip
from sparkport.runtime.npu.compiler import compile_bundle
from sparkport.runtime.npu.inspection import inspect_binaries
from sparkport.runtime.npu.loaders import read_ports
from sparkport.validate.metrics import snr_db
from tests.bundles import contents, copy, manifest
from tests.tiny import write_checkpoint

pytestmark = pytest.mark.usefixtures("emulator")
_EIGHT_BITS = {0x0008, 0x0108, 0x0308, 0x0408}


@pytest.fixture(scope="module")
def one_layer(make, checkpoint):
    flags = "--model", checkpoint, "--layers", "0:1", "--context", 16, "--chunk", 8, "--quick"
    return lambda *more: make("build", *flags, *more)


def zero_feeds(graph):
    return {port.name: np.zeros(port.shape, port.dtype) for port in read_ports(graph.path).inputs}


def verified(cli, bundle, tmp_path, *flags):
    return cli("verify", bundle, "--out", tmp_path / "parity.json", "--json", *flags).json


@pytest.mark.parametrize(("name", "floor"), [("w8", 40), ("w4", 25)])
def test_the_emulator_agrees_with_the_cpu(request, name, floor):
    bundle, tokens = request.getfixturevalue(f"{name}_bundle"), list(range(10, 27))
    with sparkport.load(bundle, "qnn") as npu:
        assert snr_db(sparkport.load(bundle).logits(tokens), npu.logits(tokens)) >= floor


@pytest.mark.parametrize(("layout", "gelu"), [("ring", "exact"), ("roll", "tanh"), ("auto", "sigmoid")])
def test_each_variant_runs_whole_and_nothing_is_narrowed(cli, one_layer, tmp_path, layout, gelu):
    bundle = one_layer("--cache-layout", layout, "--gelu", gelu)
    result = verified(cli, bundle, tmp_path, "--backend", "qnn")
    assert result["where"] == "emulated" and result["hidden_snr_db"] >= 30
    with QnnBackend() as backend:
        for role in ("decode", "prefill"):
            dump = {"dump_json_qnn_graph": "1", "json_qnn_graph_dir": str(tmp_path)}
            backend.compile([bundle / f"layers_0_1_{role}.onnx"], [tmp_path / f"{role}.onnx"], EMULATED_CHIP, dump)
    dumps = [
        json.loads(path.read_text())["graph"] for path in tmp_path.glob("QNN*.json") if "tensor_log" not in path.name
    ]
    assert len(dumps) == 2
    for graph in dumps:
        computed = {name for node in graph["nodes"].values() for name in node["output_names"]}
        assert not [name for name in computed if graph["tensors"][name]["data_type"] in _EIGHT_BITS]
        assert any(tensor["data_type"] in _EIGHT_BITS for tensor in graph["tensors"].values()), "the weights are"


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_other_architectures_run(cli, make, tmp_path, architecture):
    folder = write_checkpoint(tmp_path / "m", architecture, num_hidden_layers=1)
    bundle = make("build", "--model", folder, "--context", 16, "--quick")
    assert verified(cli, bundle, tmp_path, "--backend", "qnn")["logits_snr_db"] >= 30


@pytest.mark.parametrize("recipe", ["fp16", "fp32"])
def test_floats_run_as_fp16(cli, one_layer, tmp_path, recipe):
    assert 40 <= verified(cli, one_layer("--recipe", recipe), tmp_path, "--backend", "qnn")["hidden_snr_db"] < 90


def test_an_op_that_the_npu_lacks_fails_instead_of_falling_back(tmp_path):
    graph, x = empty_graph("g"), ir.val("x", ir.DataType.FLOAT, [2, 2])
    graph.inputs.append(x)
    graph.append(ir.node("Det", [x], outputs=[ir.val("y", ir.DataType.FLOAT, [])]))
    graph.outputs.append(graph[0].outputs[0])
    save_graph(graph, tmp_path / "det.onnx")
    with QnnBackend() as backend, pytest.raises(BackendError, match=r"det\.onnx.*whole graph(.|\n)*Det"):
        backend.run(Graph(tmp_path / "det.onnx"), [{"x": np.eye(2, dtype=np.float32)}])
    with QnnBackend() as backend, pytest.raises(BackendError, match=r"det\.onnx.*whole graph(.|\n)*Det"):
        backend.compile([tmp_path / "det.onnx"], [tmp_path / "loader.onnx"], EMULATED_CHIP)


def test_shared_binaries_hold_the_weights_once_and_are_the_same_bytes_twice(cli, one_layer, tmp_path):
    first = one_layer()
    second = copy(first, tmp_path)
    for bundle in (first, second):
        assert cli("compile", bundle, "--soc", "sm8750").status == 0
    [binary] = manifest(first)["binaries"]
    assert binary["soc"] == "8elite" and binary["shared"] and len(binary["graphs"]) == 2 and binary["qnn_version"]
    assert contents(first) == contents(second)
    assert verified(cli, first, tmp_path, "--backend", "qnn")["hidden_snr_db"] >= 30


@pytest.mark.slow
def test_two_compiles_at_once_keep_both_chips(one_layer):
    folder = one_layer("--chunk", 2, "--draft", 0)
    (folder / "validation.json").write_text('{"complete": true}')
    opened = [Bundle(folder), Bundle(folder)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_bundle, opened, map(find_chip, ("8gen2", "8sgen3"))))
    assert {(b.soc, b.vtcm_mb) for b in Bundle(folder).manifest.binaries} == {("8gen2", 8), ("8sgen3", 4)}
    assert set(map(Path.as_posix, contents(folder))) == {"manifest.json", *manifest(folder)["files"]}


def test_a_matching_binary_is_used_instead_of_compiling(cli, one_layer, tmp_path, monkeypatch):
    bundle = one_layer("--soc", "8gen1")
    monkeypatch.setenv("SPARKPORT_CACHE", str(tmp_path / "cache"))
    result = verified(cli, bundle, tmp_path, "--backend", "qnn")
    assert result["soc"] == "8gen1" and result["hidden_snr_db"] >= 25 and not list(tmp_path.glob("cache/binaries/*"))
    opened = Bundle(bundle)
    graph = opened.graphs(opened.manifest.slices[0])[0]
    for soc, shipped in (("8gen1", True), ("8elite", False)):
        with QnnBackend(find_chip(soc)) as backend:
            assert not backend.ran_shipped(graph)
            backend.run(graph, [zero_feeds(graph)])
            assert backend.ran_shipped(graph) == shipped
    assert len(list(tmp_path.glob("cache/binaries/*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.key)
def test_every_chip_compiles_and_is_right(cli, one_layer, tmp_path, chip):
    bundle = one_layer("--soc", chip.key)
    binaries = Bundle(bundle).manifest.binaries
    assert {binary.shared for binary in binaries} == {chip.htp >= 73}
    assert [found.problems for found in inspect_binaries(Bundle(bundle))] == [()] * len(binaries)
    assert verified(cli, bundle, tmp_path, "--backend", "qnn")["hidden_snr_db"] >= 25


@pytest.mark.parametrize(
    ("flags", "instead"),
    [
        (("--soc", "888", "--recipe", "w4a16"), "w8a16 --kv-bits 8"),
        (("--soc", "QCS6490", "--recipe", "fp16"), "w8a16"),
        (("--soc", "36", "--kv-bits", "16"), "--kv-bits 8"),
        (("--soc", "9elite"), "8elite"),
    ],
)
def test_what_a_chip_cannot_run_is_refused_before_the_model_is_opened(cli, flags, instead):
    assert cli("build", "--model", "/no/such/model", *flags).refused(instead)


def test_chips_are_found_by_name_part_or_id():
    assert {find_chip(name).soc_model for name in ("8elite", "8 Elite", "SM8750", "69", "Snapdragon 8-ELITE")} == {69}
    assert [find_chip(name).soc_model for name in ("8 Gen 1", "8+ Gen 1", "7+ Gen 3")] == [36, 42, 70]


def test_a_sketch_costs_what_the_built_bundle_does(cli, checkpoint, one_layer):
    built = cli("estimate", one_layer(), "--json").json
    flags = "--layers", "0:1", "--context", 16, "--chunk", 8, "--json"
    sketch = cli("estimate", "--config", checkpoint / "config.json", *flags).json
    assert built["where"] == sketch["where"] == "estimated" and sketch["random_weights"]
    assert sketch["decode"]["floor_bytes"] == built["decode"]["floor_bytes"] <= built["decode"]["read_bytes"]
    for role in ("decode", "prefill"):
        assert sketch[role]["cycles"] == pytest.approx(built[role]["cycles"], rel=0.05)
