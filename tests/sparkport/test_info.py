import pytest

from sparkport import api
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.gate.record import VALIDATION, Check, Validation
from sparkport.validate.result import write_result
from tests.bundles import copy, edit_manifest, manifest


def on_disk(folder, but):
    return sum(file.stat().st_size for file in folder.iterdir() if file.name not in but)


def test_a_bundle_says_what_it_was_built_with(cli, checkpoint, w4_bundle):
    found = cli("info", w4_bundle, "--json").json
    assert (found["kind"], found["source"]["model"]) == ("bundle", str(checkpoint))
    assert (found["settings"]["recipe"], found["settings"]["context"]) == ("w4a16", 48)
    files = sum((w4_bundle / name).stat().st_size for name in manifest(w4_bundle)["files"])
    assert found["bytes"] == sum(found["sizes"].values()) == files
    [memory] = found["npu_memory"]
    assert memory["fits"] and 0 < memory["weights"] < files and found["chips"] == {}
    out = cli("info", w4_bundle).out
    assert all(words in out for words in ("2,048 tokens", "gptq", "8-bit KV", "sparkport compile")), out


@pytest.mark.parametrize("change", ["a file", "the manifest"])
def test_a_verdict_holds_until_something_changes(w4_bundle, tmp_path, change):
    bundle = copy(w4_bundle, tmp_path)
    (bundle / VALIDATION).unlink(missing_ok=True)
    assert api.info(bundle).verdict.status == "not gated"
    origin = {"model": "tiny", "recipe": "w4a16", "random_weights": False, "backend": "cpu", "where": "cpu"}
    checks = [Check(name="files", passed=True, detail="")]
    gated = Validation(**origin, complete=True, bundle_sha256=Bundle(bundle).sha256, checks=checks)
    write_result(bundle / VALIDATION, gated)
    assert api.info(bundle).verdict.status == "passed"
    if change == "a file":
        (bundle / "head.data").write_bytes((bundle / "head.data").read_bytes()[::-1])
    else:
        edit_manifest(bundle, lambda data: data["source"].update(name="another"))
    assert api.info(bundle).verdict.status == "out of date"


@pytest.mark.parametrize("form", ["genai", "bundle"])
def test_a_package_says_so(cli, w4_bundle, tmp_path, form):
    api.package(w4_bundle, out=tmp_path / "p", format=form, cpu=True)
    found = api.info(tmp_path / "p")
    assert (found.kind, found.settings.recipe, found.verdict.status) == (f"{form} package", "w4a16", "not gated")
    assert found.bytes == on_disk(tmp_path / "p", but=("manifest.json", "sparkport_package.json", "README.md"))
    assert "for the CPU" in cli("info", tmp_path / "p").out and found.npu_memory == []


def test_another_folder_is_refused(cli, checkpoint):
    assert cli("info", checkpoint).refused("not a bundle")
