"""What a package's folder holds, and what it never does."""

import shutil

import numpy as np
import pytest

import sparkport
from tests.bundles import contents, copy, manifest
from tests.conftest import SMALL
from tests.packages import forced, record, some_tokens

TOKENS = some_tokens(24)


def assert_no_path(folder, root):
    assert not [name for name, data in contents(folder).items() if str(root).encode() in data]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.mark.parametrize("form", ["genai", "bundle"])
def test_it_has_the_licence_and_no_path_of_this_machine(make, checkpoint, tmp_path, root, form):
    source = shutil.copytree(checkpoint, tmp_path / "model")
    (source / "LICENSE.txt").write_text("Do as you like.")
    (source / "README.md").write_text("---\nlicense: mit\n---\nA model.")
    package = make("package", make("build", "--model", source, "--recipe", "fp32", *SMALL), "--cpu", "--format", form)
    assert (package / "LICENSE.txt").read_text() == "Do as you like."
    assert "| licence | mit, LICENSE.txt |" in (package / "README.md").read_text()
    assert {str(name) for name in contents(package)} == {
        *record(package)["files"],
        "README.md",
        "sparkport_package.json",
    }
    assert_no_path(package, root)


def test_a_source_that_is_gone_is_said(cli, make, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint, tmp_path / "model")
    bundle = make("build", "--model", source, "--recipe", "fp32", *SMALL)
    shutil.rmtree(source)
    assert "has no licence" in cli("package", bundle, "--cpu", "--out", tmp_path / "out").err
    assert "the source could not be reached" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("form", ["genai", "bundle"])
def test_an_8_bit_table_is_half_the_size_at_the_kl_that_it_states(make, w8_bundle, form):
    package = make("package", w8_bundle, "--cpu", "--format", form, "--embedding-bits", 8)
    assert 2 * (package / "embedding.bin").stat().st_size == (w8_bundle / "embedding.bin").stat().st_size
    logits = forced(package, TOKENS, [(0, 24)])[23] if form == "genai" else sparkport.load(package).logits(TOKENS)[-1]
    assert 1e-3 < np.abs(logits - sparkport.load(w8_bundle).logits(TOKENS)[-1]).max() < 0.2
    assert 0 < record(package)["embedding_kl"] < 1e-3
    assert f"KL of {record(package)['embedding_kl']:.5f}" in (package / "README.md").read_text()


def test_a_bundle_is_cut_down_to_one_chips_binaries(cli, make, w8_bundle, emulator, tmp_path, root):
    package = make("package", w8_bundle, "--format", "bundle", "--soc", "8elite")
    assert not [*package.glob("*.data"), *package.glob("*.onnx")]
    assert {binary["soc"] for binary in manifest(package)["binaries"]} == {"8elite"}
    assert_no_path(package, root)
    assert cli("generate", package, "--prompt", "Hi").refused("cut down", "packaged from")
    assert cli("package", package, "--out", tmp_path / "again").refused("cut down")


@pytest.mark.slow
def test_a_cut_bundle_runs_its_binaries_from_any_first_token(cli, make, checkpoint, emulator):
    shape = ("--context", 32, "--chunk", 16, "--draft", 0, "--calibration-tokens", 256)
    bundle = make("build", "--model", checkpoint, "--soc", "888", *shape)
    assert cli("compile", bundle, "--soc", "6490").status == 0
    package = make("package", bundle, "--format", "bundle", "--soc", "888")
    assert [folder.name for folder in (package / "binaries").iterdir()] == ["888"]
    with sparkport.load(package, "qnn") as cut, sparkport.load(bundle, "qnn", "888") as whole:
        np.testing.assert_array_equal(cut.logits(TOKENS), whole.logits(TOKENS))
        np.testing.assert_array_equal(cut.logits(TOKENS[1:]), whole.logits(TOKENS[1:]))


def test_a_package_is_replaced_and_the_users_own_files_stay(cli, w8_bundle, tmp_path):
    out, fresh = tmp_path / "out", tmp_path / "fresh"
    assert cli("package", w8_bundle, "--cpu", "--format", "bundle", "--out", out).status == 0
    for name in ("notes.txt", "validation.json"):
        (out / name).write_text("mine")
    for folder in (out, fresh):
        assert cli("package", w8_bundle, "--cpu", "--out", folder, "--json").json["kind"] == "genai"
    assert (out / "notes.txt").read_text() == "mine"
    (out / "notes.txt").unlink()
    assert contents(out) == contents(fresh)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), ("no chip", "--soc", "--cpu")),
        (("--cpu", "--soc", "8elite"), ("one or the other",)),
        (("--soc", "888"), ("16-bit KV cache",)),
        (("--cpu", "--context", 20), ("context of 20", "48")),
        (("--cpu", "--format", "bundle", "--context", 48), ("--context",)),
    ],
)
def test_bad_flags_are_refused_and_nothing_is_written(cli, w8_bundle, tmp_path, flags, words):
    assert cli("package", w8_bundle, "--out", tmp_path / "out", *flags).refused(*words)
    assert not list(tmp_path.iterdir())


def test_it_overwrites_neither_a_bundle_nor_another_folder(cli, make, w8_bundle, tmp_path):
    bundle, cut = copy(w8_bundle, tmp_path), make("package", w8_bundle, "--cpu", "--format", "bundle")
    before = contents(tmp_path), contents(cut)
    for source, out in ((bundle, bundle), (bundle, tmp_path), (cut, cut)):
        assert cli("package", source, "--cpu", "--out", out).refused(out)
    assert (contents(tmp_path), contents(cut)) == before


@pytest.mark.parametrize(("layers", "words"), [("0:1", "layers 0:1"), ("all", "needs prefill graphs")])
def test_part_of_a_model_and_one_without_prefill_graphs_are_refused(cli, make, checkpoint, tmp_path, layers, words):
    bundle = make("export", "--model", checkpoint, "--layers", layers, "--context", 8)
    assert cli("package", bundle, "--cpu", "--out", tmp_path / "out").refused(words)
