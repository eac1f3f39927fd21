import sysconfig

import pytest

from sparkport.runtime.backends.base import Timing
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.bench import time_bundle


def test_bench_on_the_cpu(cli, small_bundle):
    result = cli("bench", small_bundle, "--runs", 3, "--ops", "--json").json
    assert (result["where"], result["rates_from"], result["prompt_tokens"]) == ("cpu", "generation", 8)
    assert [(graph["role"], graph["tokens"], graph["runs"]) for graph in result["graphs"]] == 2 * [
        ("decode", 1, 3),
        ("prefill", 8, 3),
    ]
    assert result["prefill_tokens_per_second"] == pytest.approx(8 / result["first_token_seconds"])
    assert any("q_proj" in op["name"] for op in result["graphs"][0]["ops"])
    assert cli("bench", small_bundle, "--prompt-tokens", 16).refused("room for 15")


def test_the_median_and_the_95th_percentile(small_bundle):
    class Known(CpuBackend):
        interactive = False

        def timing(self, graph, feeds, runs, *_):
            return Timing(load_seconds=1, seconds=(1000, *range(1, 21)))

    result = time_bundle(Bundle(small_bundle), Known(), 21)
    assert (result.graphs[0].median_seconds, result.graphs[0].p95_seconds, result.load_seconds) == (11, 20, 4)


def test_a_shared_binary_is_loaded_once(small_bundle):
    class Shared(CpuBackend):
        def timing(self, graph, feeds, runs, *_):
            return Timing(load_seconds=1, seconds=(1,), shared=True)

    result = time_bundle(Bundle(small_bundle), Shared(), 1)
    assert (len(result.graphs), result.load_seconds) == (4, 2)


def test_examples_go_into_the_current_folder(cli, w8_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = cli("examples", w8_bundle, "--out", ".", "--json").json["calls"]
    assert (tmp_path / calls[0]["inputs"]["x"]["file"]).is_file() and (tmp_path / "examples.json").is_file()


def test_no_emulated_time_goes_unlabelled(cli, small_bundle):
    lines = cli("bench", small_bundle, "--backend", "qnn", "--runs", 1, "--ops").out.splitlines()
    assert all("[emulated: not a device's speed]" in line for line in (lines[0], *lines[-2:]))
    assert any("cycles" in line and "layer0." in line for line in lines) and "tokens/s" in lines[-1]


def test_doctor_on_this_machine(cli, emulator):
    run = cli("doctor", "--json")
    checks = {check["name"]: check for check in run.json["checks"]}
    assert run.status == 0 and run.json["versions"]["onnxruntime-qnn"]
    assert checks["qnn"]["device"]["where"] == "emulated"
    assert checks["cpu probe"]["status"] == checks["qnn probe"]["status"] == "ok"


def test_the_probe_notices_wrong_answers(cli, monkeypatch):
    run = CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda *call: [{"y": run(*call)[0]["y"] + 3}])
    result = cli("doctor", "--backend", "cpu")
    assert result.status == 1 and "failed cpu probe" in result.out and "steps wrong" in result.out
    assert cli("doctor", "--backend", "gpu").refused("Unknown back end")


def test_a_platform_without_qnn_is_not_at_fault(cli, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "macosx-14.0-arm64")
    run = cli("doctor")
    assert run.status == 0 and run.out.splitlines()[-1].startswith("absent qnn")
