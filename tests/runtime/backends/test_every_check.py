"""The checks through the command line, on every route."""

import json
import shutil

import pytest

from tests.tiny import write_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(params=["server", "phone", "hub"])
def backend(request):
    far_end = request.getfixturevalue(request.param)
    return {"phone": "adb://", "hub": "aihub://Samsung Galaxy S25"}.get(request.param) or far_end.backend


def test_one_flag_moves_every_check_to_the_device(cli, small_bundle, backend, tmp_path):
    bundle = shutil.copytree(small_bundle, tmp_path / "bundle")
    for command, key in (
        (("verify", "--out", tmp_path / "parity.json"), "logits_snr_db"),
        (("eval", "--windows", 2), "kl"),
    ):
        here, there = (cli(*command, bundle, "--backend", name, "--json").json for name in ("qnn", backend))
        assert there[key] == here[key] and there["backend"].startswith(backend)
    for command in (("doctor",), ("bench", bundle, "--runs", 2), ("bisect", bundle, "--prompt", "the")):
        run = cli(*command, "--backend", backend)
        assert run.status == 0, run.out + run.err


def test_the_gate_follows_the_cpus_answers_on_a_route_that_only_takes_batches(cli, make, hub, tmp_path):
    model, cases = write_checkpoint(tmp_path / "model", num_hidden_layers=1), tmp_path / "cases.json"
    bundle = make("build", "--model", model, "--context", 32, "--chunk", 32, "--quick", "--calibration-tokens", 256)
    cases.write_text(json.dumps({"prompt": "the", "expect": "Paris", "max_tokens": 3}))
    gate = ("gate", bundle, "--backend", "aihub://Samsung Galaxy S25", "--cases", cases, "--windows", 1, "--json")
    assert "choose differently" not in json.dumps(cli(*gate).json) and hub.jobs
    hub.deliver = lambda outputs: (
        {"logits": [~codes for codes in outputs["logits"]]} if "logits" in outputs else outputs
    )
    run = cli(*gate)
    assert run.status == 1 and "choose differently at token" in run.out
