from pathlib import Path

import pytest

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import check_new_folder, check_writable, replacing


def fill(folder):
    check_new_folder(folder)
    with replacing(folder) as scratch:
        scratch.mkdir()
        (scratch / "a").write_text("1")


def test_an_empty_folder_is_filled_and_stays_the_same_folder(tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    monkeypatch.chdir(tmp_path)
    before = tmp_path.stat().st_ino
    with pytest.raises(KeyError), replacing(Path()) as scratch:
        scratch.mkdir()
        raise KeyError
    fill(Path())
    assert sorted(path.name for path in Path().iterdir()) == ["a", "lost+found"] and tmp_path.stat().st_ino == before
    with pytest.raises(SparkportError, match="not empty"):
        fill(Path())


def test_a_link_to_an_empty_folder_is_followed_and_a_broken_one_refused(tmp_path):
    (tmp_path / "link").symlink_to("real")
    with pytest.raises(SparkportError, match="not a writable folder"):
        fill(tmp_path / "link")
    (tmp_path / "real").mkdir()
    fill(tmp_path / "link")
    assert (tmp_path / "real" / "a").read_text() == "1"


def test_a_device_is_not_replaced_by_a_file():
    with pytest.raises(SparkportError, match="is a device"):
        check_writable(Path("/dev/null"))
