"""Binaries with a planted fault, and hashes that match."""

import shutil

import onnx
import pytest

from sparkport.runtime.backends.qnn import QnnBackend
from sparkport.runtime.bundle.bundle import Bundle, record_files
from sparkport.runtime.npu import fingerprints, inspection
from sparkport.runtime.npu.chips import EMULATED_CHIP
from sparkport.runtime.npu.inspection import inspect_binaries
from tests.bundles import copy, edit_manifest, manifest


@pytest.fixture
def bundle(small_bundle, tmp_path):
    return copy(small_bundle, tmp_path)


def inspect(folder):
    def rehash(data):
        data["files"] = {name: record.model_dump() for name, record in record_files(folder, data["files"]).items()}

    edit_manifest(folder, rehash)
    return inspect_binaries(Bundle(folder))


def problems(folder):
    return " ".join(problem for found in inspect(folder) for problem in found.problems)


def binary(folder, index):
    return folder / manifest(folder)["binaries"][index]["file"]


def unstamp(folder):
    """As release 0.1.0 wrote them, so that only the compiler can find a fault."""
    for path in folder.glob("binaries/*/*/*.onnx"):
        model = onnx.load(path)
        model.ir_version = 14
        kept = {entry.key: entry.value for entry in model.metadata_props if not entry.key.startswith("sparkport")}
        onnx.helper.set_model_props(model, kept)
        onnx.save(model, path)


def zeroed(folder):
    binary(folder, -1).write_bytes(bytes(binary(folder, -1).stat().st_size))


def swapped(folder):
    shutil.copyfile(binary(folder, 0), binary(folder, -1))


def loaders_swapped(folder):
    first, second = binary(folder, -1).parent.glob("*.onnx")
    shutil.copyfile(first, second)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x10
    path.write_bytes(data)


def one_bit(folder):
    flip(binary(folder, -1))


def stale(folder):
    flip(folder / "head.data")


def test_what_was_compiled_here_is_compared_without_compiling_again(bundle, monkeypatch):
    monkeypatch.delattr(fingerprints, "compile_into")
    assert [(found.depth, found.problems) for found in inspect(bundle)] == [("compared", ())] * 2
    assert {onnx.load(path).ir_version for path in bundle.glob("binaries/*/*/*.onnx")} == {10}


@pytest.mark.parametrize("fault", [zeroed, swapped, loaders_swapped, one_bit, stale])
def test_a_fault_shows_even_without_qnn(bundle, monkeypatch, fault):
    monkeypatch.setattr(inspection, "compiler_version", lambda: None)
    assert {(found.depth, found.limit, found.problems) for found in inspect(bundle)} == {
        ("described", "QNN is not installed", ())
    }
    fault(bundle)
    assert "binaries/8elite/head-" in problems(bundle)


@pytest.mark.parametrize("fault", [pytest.param(one_bit, marks=pytest.mark.slow), stale])
def test_the_compiler_finds_other_weights_and_compiling_again_mends_them(cli, bundle, fault):
    unstamp(bundle)
    fault(bundle)
    assert "is not what its graphs compile to" in problems(bundle)
    assert cli("compile", bundle, "--soc", "8elite").status == 0
    assert not problems(bundle)


@pytest.mark.parametrize(
    ("claim", "words"),
    [
        ({"soc": "8gen3"}, "for the chip with id 69"),
        ({"soc": "dragonwing6490"}, "asks for 8 MB of VTCM, and the Dragonwing 6490 has 2"),
        ({"vtcm_mb": 4}, "the manifest says 4"),
    ],
)
def test_the_binary_must_be_what_the_manifest_says(bundle, claim, words):
    edit_manifest(bundle, lambda data: [entry.update(claim) for entry in data["binaries"]])
    assert words in problems(bundle)


def test_a_graph_without_a_binary(bundle):
    edit_manifest(bundle, lambda data: data["binaries"].pop())
    assert "head_decode.onnx has no binary for 8elite" in problems(bundle)


def test_a_binary_of_the_release_passes(bundle):
    """It was compiled with no VTCM option, which gives other bytes than 4 does."""
    entry = manifest(bundle)["binaries"][-1]
    shutil.rmtree(folder := binary(bundle, -1).parent)
    folder.mkdir()
    with QnnBackend(compile_only=True) as backend:
        graphs, loaders = [bundle / name for name in entry["graphs"]], [bundle / n for n in entry["graphs"].values()]
        backend.compile(graphs, loaders, EMULATED_CHIP, {"vtcm_mb": "0"})
    unstamp(bundle)
    edit_manifest(bundle, lambda data: data["binaries"][-1].pop("vtcm_mb"))
    assert [(found.depth, found.problems) for found in inspect(bundle)] == [("compared", ())] * 2


def test_with_another_release_of_qnn_it_says_how_far_the_loaders_vouch_for_a_binary(bundle, monkeypatch):
    monkeypatch.setattr(inspection, "compiler_version", lambda: "2.99.0")
    assert {(found.depth, "2.99.0" in found.limit) for found in inspect(bundle)} == {("described", True)}
    unstamp(bundle)
    assert {(found.depth, found.problems) for found in inspect(bundle)} == {("unread", ())}
