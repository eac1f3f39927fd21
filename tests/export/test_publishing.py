import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.files import HIDDEN
from tests.bundles import contents, copy, edit_manifest

FLAGS = "--layers", "0:1", "--context", 8


@pytest.fixture
def export(cli, checkpoint):
    return lambda out: cli("export", "--model", checkpoint, *FLAGS, "--out", out)


@pytest.fixture
def old(fp32_bundle, tmp_path):
    out = copy(fp32_bundle, tmp_path)
    (out / ".git/refs/tags").mkdir(parents=True)
    (out / "validation.json").write_text('{"complete": true}')
    return out


def assert_only_the_new_bundle(out):
    assert set(map(Path.as_posix, contents(out))) == {"manifest.json", *Bundle(out).manifest.files}
    assert (out / ".git/refs/tags").is_dir() and Bundle(out).settings.context == 8


def test_a_rebuild_keeps_the_folder_and_drops_the_verdict_on_the_old_bundle(export, old, monkeypatch):
    monkeypatch.chdir(old)
    assert export(".").status == 0
    assert_only_the_new_bundle(Path())
    (old / "validation.json").write_text("of these very bytes")
    assert export(".").status == 0 and (old / "validation.json").exists()


def test_a_users_file_with_a_name_that_the_bundle_needs_is_kept(export, old):
    (old / "layers_0_1.data").write_text("mine")
    assert "layers_0_1.data.1.old" in export(old).err
    assert (old / "layers_0_1.data.1.old").read_text() == "mine"


def test_an_old_manifest_removes_nothing_outside_its_folder(export, old, tmp_path):
    (tmp_path / "thesis").write_text("mine")
    (old / "up").symlink_to("..")
    edit_manifest(old, lambda data: data["files"].update({"../thesis": {}, "up/thesis": {}, ".": {}}))
    assert export(old).status == 0 and (tmp_path / "thesis").exists()


def test_a_build_that_cannot_replace_an_open_file_keeps_the_old_bundle_and_its_own_work(export, old):
    before, rename = contents(old), Path.rename

    def as_on_windows(path, target):
        if path == old / "embedding.bin":
            raise PermissionError(13, "The file is being used by another process", str(path))
        return rename(path, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "rename", as_on_windows)
        assert export(old).refused("embedding.bin is in use", "left as it was")
    assert contents(old) == before
    assert "Keeping layers_0_1" in export(old).err
    assert_only_the_new_bundle(old)


@pytest.mark.slow
def test_mounted_volumes(checkpoint, tmp_path):
    """As Docker has them: an empty one, a full one and a read-only one."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this system does not let a test mount a folder of its own")
    script = f"""
        mkdir empty small locked
        mount -t tmpfs none empty; mount -t tmpfs -o size=8k none small; mount -t tmpfs -o ro none locked
        for out in empty empty small locked; do
            "$0" -m sparkport export --model "$1" {" ".join(map(str, FLAGS))} --out $out 2>&1 | grep -E '^(Wrote|error)'
        done
        ls -A empty | xargs
    """
    command = ["unshare", "-rm", "sh", "-c", script, sys.executable, checkpoint]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    lines = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout.splitlines()
    assert lines[0].startswith("Wrote") and lines[1] == lines[0]
    assert "disk is full" in lines[2] and "not a writable folder" in lines[3]
    assert "manifest.json" in lines[4] and HIDDEN not in lines[4]
