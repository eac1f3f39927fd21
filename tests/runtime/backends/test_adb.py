"""Stand-ins for adb and qnn-net-run, which execute the pushed binary on the real emulator."""

import numpy as np
import pytest

import sparkport
from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.choice import backend_for
from sparkport.runtime.backends.common import binary as binaries
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.npu.chips import find_chip
from tests.runtime.backends.graphs import COS, TOKENS, WIDTH, assert_same, samples, write_graph
from tests.runtime.backends.phone import script


def test_logits_equal_local_qnn_and_generating_is_refused(phone, small_bundle, local_logits, cli):
    with sparkport.load(small_bundle, "adb://") as model:
        np.testing.assert_array_equal(model.logits(TOKENS), local_logits)
        with pytest.raises(SparkportError, match="adb://R5C loads a graph anew"):
            model.generate_tokens(TOKENS)
    assert cli("generate", small_bundle, "--prompt", "a", "--raw", "--backend", "adb://").refused("cannot generate")
    assert not list((phone.tmp / "sparkport/jobs").iterdir())


def test_a_pulled_cable_keeps_the_finished_jobs_and_nothing_is_pushed_twice(phone, graph, local):
    batch = samples(3)
    phone.set(unplug_after=1)
    with open_backend("adb://R5C") as backend:
        assert (backend.interactive, backend.device.where, backend.device.soc) == (False, "emulated", "8elite")
        backend.job_bytes = 2 * (2 * 2 * WIDTH)
        with pytest.raises(BackendError, match=r"(?s)connection dropped.*results so far are kept"):
            backend.run(graph, batch)
    phone.set()
    with open_backend("adb://R5C") as backend:
        backend.job_bytes = 2 * (2 * 2 * WIDTH)
        assert_same(backend.run(graph, batch), local.run(graph, batch))
    assert len(phone.calls("--retrieve_context")) == len(phone.calls('"push"')) == 1


def test_times_and_ops_come_from_the_phones_profile(phone, graph):
    with open_backend("adb://") as backend:
        timing = backend.timing(graph, samples(1)[0], 3, ops=True)
    assert len(timing.seconds) == 3 and min(timing.seconds) > 0 < timing.load_seconds
    assert {"add", "sub"} <= {op.name for op in timing.ops}


@pytest.mark.parametrize(
    ("name", "state", "words"),
    [
        ("adb://", {"devices": {}}, "sees no device. Plug one in"),
        ("adb://", {"devices": {"a": "device", "b:5555": "device"}}, "several devices.*adb://a, adb://b:5555"),
        ("adb://$(touch pwned)", {}, "sees no device '.*Choose from: adb://R5C"),
        ("adb://", {"devices": {"a": "unauthorized"}}, "allow USB debugging"),
        ("adb://", {"devices": {"a": "offline"}}, "is offline"),
        ("adb://", {"devices": {"a": "no permissions (user in plugdev group)"}}, "udev rule"),
        ("adb://", {"soc": "SM8550"}, "is a Snapdragon 8 Gen 2.*names the 8 Elite.*--soc 8gen2"),
    ],
)
def test_the_wrong_phone_is_refused_before_anything_is_pushed(phone, name, state, words):
    phone.set(**state)
    with pytest.raises(BackendError, match=words):
        open_backend(name, "8elite")
    assert not list(phone.tmp.iterdir())


def test_the_wrong_tools_are_refused_before_anything_is_pushed(phone, monkeypatch):
    def refused(words):
        with pytest.raises(BackendError, match=words):
            open_backend("adb://")
        assert not list(phone.tmp.iterdir())

    phone.set(soc="Tensor")
    refused("chip that sparkport does not know .Tensor")
    phone.set(soc="SM8550")
    refused("lacks .*libQnnHtpV73Stub.so")
    (phone.sdk / "sdk.yaml").write_text("version: 2.9.0\n")
    refused("version 2.9.0, and cannot load")
    (phone.sdk / "sdk.yaml").unlink()
    refused("is not a QAIRT SDK")
    monkeypatch.delenv("QAIRT_SDK_ROOT")
    refused("set QAIRT_SDK_ROOT")
    monkeypatch.setenv("PATH", str(phone.tmp))
    refused("There is no adb")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"full": True}, "it is full.*rm -r /data/local/tmp/sparkport"),
        ({"hang": True}, "it hung.*SPARKPORT_TIMEOUT"),
        ({"failure": "[ ERROR ] Stub lib id mismatch"}, "older QNN libraries"),
        (
            {"failure": "[ ERROR ] Failed to create context from binary with err 5000"},
            "does not suit the device's chip",
        ),
    ],
)
def test_a_failed_job_is_explained_and_leaves_nothing(phone, graph, fault, words):
    phone.set(**fault)
    with open_backend("adb://") as backend:
        if "hang" in fault:
            backend._phone.limit = 3
        with pytest.raises(BackendError, match=words):
            backend.run(graph, samples(1))
    assert not list((phone.tmp / "sparkport/jobs").iterdir())
    assert "full" not in fault or [path.name for path in (phone.tmp / "sparkport").iterdir()] == ["jobs"]


def test_an_input_of_the_wrong_type_is_refused(phone, graph):
    [feeds] = samples(1)
    with open_backend("adb://") as backend, pytest.raises(BackendError, match=r"q_rope/cos as uint16 \[1, 512\]"):
        backend.run(graph, [feeds | {COS: feeds[COS].view(np.int16)}])


def test_an_unknown_chip_needs_soc_and_is_recorded_as_itself(phone, small_bundle, capsys):
    script(phone.folder / "system/bin/getprop", "case $1 in ro.soc.model) echo QCS8275;; esac")
    with pytest.raises(BackendError, match=r"does not know \(QCS8275\).*--soc"):
        backend_for(Bundle(small_bundle), "adb://")
    assert backend_for(Bundle(small_bundle), "adb://", "8elite").device.soc == "QCS8275 as 8elite"
    assert "Warning" in capsys.readouterr().err


def test_a_real_phone_is_given_the_binary_that_ships(phone, small_bundle):
    script(phone.folder / "system/bin/uname", "echo aarch64")
    bundle = Bundle(small_bundle)
    graph = bundle.graphs(bundle.manifest.slices[0])[0]
    assert open_backend("adb://")._binary(graph).file == graph.binaries[0].binary


def test_only_an_arm_phone_counts_as_hardware(phone):
    script(phone.folder / "system/bin/uname", "echo aarch64")
    assert open_backend("adb://").device.where == "hardware"
    script(phone.folder / "system/bin/getprop", "case $1 in ro.soc.model) echo SM8750;; ro.boot.qemu) echo 1;; esac")
    assert open_backend("adb://").device.where == "emulated"


def test_a_host_without_a_compiler_picks_the_graph_out_of_a_shared_binary(small_bundle, monkeypatch, tmp_path):
    bundle, chip, version = Bundle(small_bundle), find_chip("8elite"), binaries.compiler_version()
    monkeypatch.setattr(binaries, "compiler_version", lambda: None)
    for part in bundle.manifest.slices:
        for index, role in enumerate(part.graphs):
            found = binaries.context_binary(bundle.graph(part, bundle.keys[role]), chip, version)
            assert (found.index, found.count) == (index, 2)
            assert {slot.name: slot.shape for slot in found.inputs}["x"] == part.graphs[role].inputs["x"].shape
    for graph, runtime in ((bundle.graph(part, bundle.keys[role]), "2.9"), (write_graph(tmp_path), version)):
        with pytest.raises(BackendError, match="no QNN compiler"):
            binaries.context_binary(graph, chip, runtime)
