import errno

import filelock
import pytest

from sparkport.export import plan, writer
from tests.bundles import contents, copy


@pytest.fixture
def build(cli, checkpoint, monkeypatch):
    monkeypatch.setattr(plan, "SLICE_LAYERS", 2)
    flags = "--model", checkpoint, "--context", 24, "--chunk", 8, "--recipe", "w4a16", "--calibration-tokens", 2048
    return lambda out, *more: cli("build", *flags, "--out", out, *more)


def fill_the_disk(patch):
    add = writer.DataFile.add

    def failing(self, name, array):
        if name.startswith("layer3."):
            raise OSError(errno.ENOSPC, "No space left on device")
        add(self, name, array)

    patch.setattr(writer.DataFile, "add", failing)


def test_a_full_disk_spares_the_old_bundle_and_the_build_goes_on_to_the_same_bytes(build, fp32_bundle, tmp_path):
    out = copy(fp32_bundle, tmp_path)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with pytest.MonkeyPatch.context() as patch:
        fill_the_disk(patch)
        assert build(out).refused("disk is full")
    assert contents(out) == before

    resumed = build(out)
    assert "Keeping layers_0_2" in resumed.err and "Keeping layers_2_4" not in resumed.err
    assert (out / "notes.txt").read_text() == "mine"
    (out / "notes.txt").unlink()
    assert build(tmp_path / "straight").status == 0
    assert contents(out) == contents(tmp_path / "straight")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "straight"]


def test_other_settings_start_afresh(build, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        fill_the_disk(patch)
        build(tmp_path / "b", "--quick")
    run = build(tmp_path / "b", "--quick", "--gelu", "tanh")
    assert run.status == 0 and "Keeping" not in run.err


def test_a_swap_that_was_cut_short_gives_the_old_bundle_back(build, fp32_bundle, tmp_path):
    (tmp_path / ".b.partial").mkdir()
    copy(fp32_bundle, tmp_path).rename(tmp_path / ".b.partial" / "previous")
    with pytest.MonkeyPatch.context() as patch:
        fill_the_disk(patch)
        build(tmp_path / "b", "--quick")
    assert contents(tmp_path / "b") == contents(fp32_bundle)


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_that_is_not_a_bundle_is_left_alone(build, tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert build(tmp_path).refused("not a bundle")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_two_builds_do_not_share_a_destination(build, tmp_path):
    with filelock.FileLock(tmp_path / ".b.partial" / "lock"):
        assert build(tmp_path / "b").refused("Another process")
