"""`compare` as a table of devices, against a stand-in for AI Hub."""

import pytest

pytestmark = pytest.mark.slow


def test_only_hardware_has_a_speed_and_it_is_asked_each_time(cli, small_bundle, hub, tmp_path):
    backends = "--backend", "qnn", "--backend", "aihub://Samsung Galaxy S25", "--backend", "unknown://"
    command = "compare", small_bundle, *backends, "--windows", 2, "--out", tmp_path / "table"
    run = cli(*command, "--json")
    emulated, device, unknown = run.json["rows"]
    assert (device["where"], device["against"], device["kl"]) == ("hardware", 1, emulated["kl"])
    assert device["decode_tokens_per_second"] > 0 and emulated["decode_tokens_per_second"] is None
    assert run.status == 1 and unknown["error"] and unknown["decode_cycles"] == device["decode_cycles"]
    again = cli(*command)
    assert "on aihub" in again.err and "on qnn" not in again.err and "decode tokens/s" in again.out
