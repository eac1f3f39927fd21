import inspect
import shutil
import sys
from functools import partial

import numpy as np
import pytest

from sparkport import api
from sparkport.api import measuring
from sparkport.commands import comparing, making
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.npu.estimate import read_estimate
from tests.bundles import manifest
from tests.tiny import write_checkpoint

QUICK = ("--quick", "--calibration-tokens", 64, "--context", 16, "--chunk", 16, "--draft", 0, "--windows", 4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("one-layer") / "tiny", num_hidden_layers=1)


@pytest.fixture
def calls(monkeypatch):
    """The API functions that ran, which still do their work."""
    made = []

    def counted(function, *arguments, **keywords):
        made.append(function.__name__)
        return function(*arguments, **keywords)

    for name in ("build", "estimate", "evaluate"):
        monkeypatch.setitem(vars(api), name, partial(counted, getattr(api, name)))
    return made


@pytest.fixture(scope="module")
def grid(cli, model, tmp_path_factory, emulator):
    folder = tmp_path_factory.mktemp("grid")
    command = "compare", "--model", model, *QUICK, "--vary", "recipe=w8a16,missing.toml,w4a16", "--out", folder
    return command, cli(*command, "--json")


def test_a_grid_goes_on_past_a_row_that_fails(grid):
    run = grid[1]
    w8, missing, w4 = run.json["rows"]
    assert run.status == 1 and run.json["failure"] == "row 2 of 3"
    assert "missing.toml" in missing["error"] and missing["kl"] is None and not missing["unbeaten"]
    assert (w8["recipe"], w4["recipe"], w4["varied"]) == ("w8a16", "w4a16", {"recipe": "w4a16"})
    assert w4["against"] == 1 and w4["difference"]["beyond_error"] and w4["difference"]["kl"] > 0
    assert w8["unbeaten"] and w4["bytes"] < w8["bytes"] and w8["decode_tokens_per_second"] is None


def test_a_row_has_the_figures_of_eval_and_estimate(grid):
    row = grid[1].json["rows"][2]
    scored, costed = api.evaluate(row["bundle"], windows=4), read_estimate(Bundle(row["bundle"]))
    assert (row["kl"], row["kl_stderr"], row["top1"]) == (scored.kl, scored.kl_stderr, scored.top1)
    assert (row["decode_cycles"], row["prefill_cycles"]) == (costed.decode.cycles, costed.prefill_cycles_per_token)


def test_a_second_run_redoes_only_what_failed_or_was_damaged(cli, grid, calls):
    command, first = grid
    run = cli(*command)
    assert calls == ["build"] and "worse than row 1" in run.out and "Row 2 failed" in run.out
    assert "Best trade-off: row 1 (recipe=w8a16)" in run.out and "not measured on a device" in run.out
    weights = command[-1] / "recipe-w8a16" / "head.data"
    weights.write_bytes(weights.read_bytes()[::-1])
    assert cli(*command, "--json").json == first.json and calls == ["build"] * 3


def test_a_given_bundle_that_was_damaged_since_its_last_run_fails(cli, fp32_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "_cycles", lambda *_: measuring.Cycles())
    bundle = shutil.copytree(fp32_bundle, tmp_path / "bundle")
    command = "compare", fp32_bundle, bundle, "--windows", 2, "--out", tmp_path / "out"
    assert cli(*command).status == 0
    (bundle / "head.data").write_bytes((bundle / "head.data").read_bytes()[::-1])
    assert (run := cli(*command)).status == 1 and "head.data does not have its recorded hash" in run.out + run.err


@pytest.mark.slow
def test_rows_share_cycles_and_follow_a_changed_file(cli, model, tmp_path, calls, monkeypatch, emulator):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.toml").write_text('base = "w8a16"')
    command = "compare", "--model", model, *QUICK, "--recipe", "r.toml", "--vary", "without=none,rotate", "--json"
    first = cli(*command).json["rows"]
    assert calls.count("estimate") == 1 and first[0]["decode_cycles"] == first[1]["decode_cycles"] > 0
    assert first[0]["kl"] != first[1]["kl"] and (tmp_path / "out" / "compare" / "compare.html").exists()
    (tmp_path / "r.toml").write_text('base = "w8a16"\nmethods = { first_token = false }')
    assert cli(*command).status == 0
    assert "first_token" not in manifest(tmp_path / "out" / "compare" / "without-none")["settings"]["methods"]


@pytest.mark.slow
def test_bundles_on_two_back_ends(cli, grid, tmp_path):
    w8, _, w4 = (row["bundle"] for row in grid[1].json["rows"])
    flags = "--backend", "cpu", "--backend", "qnn", "--windows", 2, "--out", tmp_path / "page.html", "--json"
    rows = cli("compare", w8, w4, *flags).json["rows"]
    assert [(row["where"], row["against"]) for row in rows] == [
        ("cpu", None),
        ("emulated", 1),
        ("cpu", 1),
        ("emulated", 2),
    ]
    assert rows[1]["difference"]["kl"] == pytest.approx(np.mean(rows[1]["window_kl"]) - rows[0]["kl"])
    assert not any(row["decode_tokens_per_second"] for row in rows), "an emulator's speed is no device's"
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]


@pytest.mark.slow
def test_bundles_of_different_contexts_see_the_same_tokens(model, tmp_path, emulator):
    result = api.compare(vary="context=16,24", model=model, recipe="fp32", chunk=8, draft=0, windows=2, out=tmp_path)
    assert len({row.tokens_sha256 for row in result.rows}) == 1 and result.rows[1].against == 1
    assert result.rows[1].unbeaten and result.notes == ()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "nothing to compare"),
        (("--vary", "recipe"), "no values"),
        (("--vary", "recipie=w8a16"), "cache-layout"),
        (("--vary", "text=a,b"), "calibration-text"),
        (("--vary", "gelu=exact,fast"), "'tanh'"),
        (("--vary", "kv-bits=8,4"), "--kv-bits 4"),
        (("--vary", "gelu=exact", "--gelu", "tanh"), "twice"),
        (("--vary", "chunk=" + ",".join(map(str, range(2, 300)))), "256"),
        (("--vary", "gelu=exact", "--text", "absent.txt"), "absent.txt"),
        (("--vary", "gelu=exact", "--backend", "gpu"), "gpu"),
        (("--vary", "context=16,64", "--window-tokens", 32), "shortest context, 16"),
        (("--vary", "gelu=exact", "--out", "page.html"), "folder"),
        (("absent",), "no such folder"),
        (("absent", "--recipe", "w4a16"), "--vary"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, model, tmp_path, monkeypatch, calls, flags, words):
    monkeypatch.chdir(tmp_path)
    assert cli("compare", "--model", model, *flags).refused(words)
    assert not calls and not list(tmp_path.iterdir())


def test_a_grid_with_no_sound_row_is_an_error(cli, tmp_path):
    assert cli("compare", "--model", tmp_path, "--vary", "gelu=exact,tanh", "--out", tmp_path / "g").refused("config")


def test_only_a_cluster_needs_dask(cli, grid, monkeypatch, tmp_path):
    for package in ("dask", "distributed"):
        monkeypatch.setitem(sys.modules, package, None)
    bundle = shutil.copytree(grid[1].json["rows"][0]["bundle"], tmp_path / "b")
    assert cli("compare", bundle, "--windows", 4, "--out", tmp_path / "g").status == 0
    assert cli("compare", bundle, "--cluster", "unused", "--out", tmp_path / "g").refused("sparkport[cluster]")


def test_it_takes_the_flags_of_build():
    build, compare = (set(inspect.signature(command).parameters) for command in (making.build, comparing.compare))
    assert build - compare == {"layers", "lm_head"}
