"""The worker, and as much of a Snapdragon's path as runs without one."""

import signal
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.base import Device
from sparkport.runtime.backends.common.identity import loadable_binary, recognise
from sparkport.runtime.backends.common.logs import diagnose
from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.backends.qnn import QnnBackend, compiler_version
from sparkport.runtime.backends.worker import uploads
from sparkport.runtime.backends.worker.buffers import BoundSession, Buffers, shared_memory
from sparkport.runtime.backends.worker.machine import chip_description, identify
from sparkport.runtime.backends.worker.residency import shared_loaders
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.graph import Graph, Precompiled
from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.files import file_sha256
from sparkport.runtime.npu.chips import CHIPS, find_chip
from sparkport.runtime.npu.loaders import read_loader, read_ports
from tests.runtime.backends.graphs import COS, assert_same, samples


@pytest.mark.parametrize(
    ("description", "key"),
    [
        *((chip.parts[0], chip.key) for chip in CHIPS),
        ("Snapdragon(R) X Elite - X1E78100 - Qualcomm(R) Oryon(TM) CPU", "xelite"),
        ("Snapdragon(R) X 10-core X1P64100 @ 3.40 GHz", "xelite"),
        ("Snapdragon(R) X2 Elite - X2E88100 - Qualcomm Oryon(TM) CPU", "x2elite"),
        ("qcom,qcs6490-rb3gen2 qcom,qcm6490", "dragonwing6490"),
        ("qcom,qcs9100-ride qcom,sa8775p", "dragonwingiq9075"),
        ("SM8750P", "8elite"),
        ("sm8850-ad", "8elitegen5"),
        ("SM87501 Tensor G4 raspberrypi,5-model-b 69", None),
    ],
)
def test_a_chip_is_recognised_in_the_systems_words(description, key):
    assert recognise(description) == (key and find_chip(key))


def test_a_board_describes_itself(tmp_path, emulator):
    (tmp_path / "proc/device-tree").mkdir(parents=True)
    (tmp_path / "proc/device-tree/compatible").write_bytes(b"radxa,dragon-q6a\0qcom,qcm6490\0")
    assert identify("linux-aarch64", True, chip_description(tmp_path), None) == ("hardware", find_chip("6490"))


def test_hardware_is_claimed_only_with_an_npu():
    assert identify("linux-x86_64", True, "SM8550", None) == ("emulated", find_chip("8elite"))
    for platform, words in (("win-arm64", "driver"), ("linux-aarch64", "fastrpc")):
        with pytest.raises(BackendError, match=words):
            identify(platform, False, "SM8750", find_chip("8elite"))
    with pytest.raises(BackendError, match="--soc xelite"):
        identify("win-arm64", True, "X1E80100", find_chip("8elite"))
    assert identify("linux-aarch64", True, "QCS8275", find_chip("8gen3")) == ("hardware", find_chip("8gen3"))
    with pytest.raises(BackendError, match=r"x86-64 Python reaches it from 3\.12"):
        identify("win-amd64", False, "Snapdragon(R) X Elite - X1E78100", None)
    assert identify("win-amd64", False, "AMD Ryzen 7", None)[0] == "emulated"
    assert identify("win-amd64", True, "X1E78100", None) == ("hardware", find_chip("xelite"))


@pytest.mark.parametrize(
    ("where", "soc", "version", "shared", "loads"),
    [
        ("hardware", "8elite", "2.51.0", True, True),
        ("hardware", "8elite", "2.9.0", False, True),
        ("hardware", "8elite", "2.100.0", False, False),
        ("hardware", "8gen3", "2.51.0", False, False),
        ("emulated", "8elite", "2.51.0", True, False),
        ("emulated", "8elite", "2.51.0", False, True),
    ],
)
def test_which_binary_a_device_loads(tmp_path, where, soc, version, shared, loads):
    graph = Graph(tmp_path, binaries=(Precompiled(soc, version, shared, tmp_path, tmp_path),))
    device = Device(backend="qnn", where=where, soc="8elite", qnn_version="2.51.0")
    assert bool(loadable_binary(graph, device)) == loads


def test_a_binary_that_asks_for_more_vtcm_than_the_chip_has_is_passed_over(tmp_path):
    device = Device(backend="qnn", where="hardware", soc="dragonwing6490", qnn_version="2.51.0")
    binaries = tuple(Precompiled(device.soc, "2.51.0", False, tmp_path, tmp_path, size) for size in (4, 2))
    assert loadable_binary(Graph(tmp_path, binaries=binaries), device).vtcm_mb == 2
    assert "VTCM" in diagnose("Failed to create context from binary. Error code: 5005")


@pytest.mark.slow
def test_first_use_on_hardware_compiles_a_slice_into_one_binary(small_bundle):
    """The bundle's own are for the 8 Elite."""
    bundle = Bundle(small_bundle)

    def loaders(soc, where="hardware"):
        device = Device(backend="qnn", where=where, soc=soc, qnn_version=compiler_version())
        return next(shared_loaders(bundle, device), {})

    assert not loaders("8gen1") and not loaders("8gen3", "emulated")
    assert {loader.is_relative_to(small_bundle) for loader in loaders("8elite").values()} == {True}
    made = loaders("8gen3")
    [binary] = {loader.with_name(read_loader(loader).binary) for loader in made.values()}
    assert [read_loader(loader).ports for loader in made.values()] == [read_ports(graph.path) for graph in made]
    assert (
        len(made) == 2
        and binary.stat().st_size < 1.2 * (small_bundle / bundle.manifest.binaries[0].file).stat().st_size
    )


def test_bound_buffers_give_what_a_plain_run_gives(graph):
    session, batch = cpu_session(graph.path), samples(3)
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    npu = SimpleNamespace(memory_info=lambda kind: memory)
    assert shared_memory(npu) is None  # it has no allocator yet
    ort.create_and_register_allocator(memory, None)
    buffers = Buffers(shared_memory(npu))
    bound, kept = BoundSession(session, buffers), buffers.allocate(batch[0][COS].shape, np.uint16)
    found = []
    for feeds in batch:
        kept[...] = feeds[COS]
        found.append(bound(feeds | {COS: kept}))
    assert_same(found, [run_session(session, feeds) for feeds in batch])
    assert buffers.copied_bytes == len(batch) * 3 * kept.nbytes  # one of two inputs, and two outputs


def test_provider_options_reach_the_session_and_a_hung_worker_is_ended(graph, tmp_path, emulator):
    profile = tmp_path / "profile.csv"
    with QnnBackend(provider={"profiling_level": "basic", "profiling_file_path": str(profile)}) as backend:
        backend.run(graph, samples(1))
        assert "EXECUTE" in profile.read_text()
        process, backend._worker.limit = backend._worker._process, 1
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(BackendError, match="no answer for 1 s"):
            backend.run(graph, samples(1))
        assert process.poll() is not None


def test_a_transfer_goes_on_where_it_stopped_and_is_checked(tmp_path):
    data = np.random.default_rng().integers(0, 256, 100, np.uint8)
    data.tofile(tmp_path / "file")
    sha256 = file_sha256(tmp_path / "file")
    uploads.append(sha256, 0, data[:60])
    assert uploads.held([sha256]) == [60]
    uploads.append(sha256, 60, data[:40])
    with pytest.raises(BackendError, match="damaged on its way"):
        uploads.assemble({"a/b": sha256})
    assert uploads.held([sha256]) == [0]
    uploads.append(sha256, 0, data)
    np.testing.assert_array_equal(np.fromfile(uploads.assemble({"a/b": sha256}) + "/a/b", np.uint8), data)


@pytest.mark.parametrize("name", ["", "gpu", "ssh", "cpu://", "adb:", "http://host"])
def test_an_unknown_back_end(name):
    with pytest.raises(SparkportError, match=r"Unknown back end.*aihub://"):
        open_backend(name)


@pytest.mark.parametrize("limit", ["0", "-1", "1.5", "soon", "9" * 5000])
def test_a_bad_time_limit(monkeypatch, limit, emulator):
    monkeypatch.setenv("SPARKPORT_TIMEOUT", limit)
    with pytest.raises(SparkportError, match="SPARKPORT_TIMEOUT"):
        open_backend("qnn")
