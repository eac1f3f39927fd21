import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import child_environment
from sparkport.runtime.publishing import FolderInUse, Replaceable, publishing

KIND = Replaceable("thing", "index.json")
OLD, NEW = {"a": "old", "gone/b": "old"}, {"a": "new", "mine": "new", "more/c": "new"}
MOVES = 8
posix = pytest.mark.skipif(os.name == "nt", reason="needs links, or signals that can be caught")


def write(out, files, kind=KIND):
    with publishing(out, kind) as folder:
        for name, text in whole(files).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)


def whole(files):
    return files | {"index.json": json.dumps({"format": "sparkport-thing", "files": files})}


def read(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def out(tmp_path):
    write(tmp_path / "out", OLD)
    (tmp_path / "out/mine").write_text("the user's")
    return tmp_path / "out"


def assert_replaced(out):
    assert read(out) == whole(NEW) | {"mine.1.old": "the user's"}
    assert not (out / "gone").exists() and list(out.parent.iterdir()) == [out]


def signalled(out, move, number):
    """Replace the folder in a process that sends itself a signal before one of the moves."""
    script = f"""if True:
        import itertools, os, pathlib, runpy, sys
        tests, rename, moves = runpy.run_path(sys.argv[1]), pathlib.Path.rename, itertools.count()
        def counted(path, target):
            if not path.name.startswith(".sparkport-") and next(moves) == {move}:
                os.kill(os.getpid(), {int(number)})
            return rename(path, target)
        pathlib.Path.rename = counted
        tests["write"](pathlib.Path(sys.argv[2]), tests["NEW"])
    """
    assert subprocess.run([sys.executable, "-c", script, __file__, out], env=child_environment()).returncode


@pytest.mark.parametrize("failing", range(MOVES))
def test_a_move_that_is_refused_leaves_the_folder_as_it_was(out, failing):
    before, rename, moves = read(out), Path.rename, iter(range(100))

    def refusing(path, target):
        if not path.name.startswith(".sparkport-") and next(moves) == failing:
            raise PermissionError(13, "In use", str(path))
        return rename(path, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(FolderInUse):
        patch.setattr(Path, "rename", refusing)
        write(out, NEW)
    assert read(out) == before and not (out / "more").exists()
    write(out, NEW)
    assert_replaced(out)


def test_with_a_file_open_the_folder_is_wholly_old_or_wholly_new(out):
    before = read(out)
    with (out / "gone/b").open() as file:
        try:
            write(out, NEW)
        except FolderInUse:
            assert read(out) == before
        else:
            assert_replaced(out)
        assert file.read() == "old"


@pytest.mark.parametrize("move", [1, MOVES - 1])
def test_a_kill_leaves_no_mixture_that_opens_and_the_next_run_puts_the_old_files_back(out, move):
    before = read(out)
    signalled(out, move, getattr(signal, "SIGKILL", signal.SIGTERM))
    assert not KIND.files(out)
    with pytest.raises(KeyError), publishing(out, KIND):
        raise KeyError
    assert {name: text for name, text in read(out).items() if name != ".sparkport-lock"} == before
    write(out, NEW)
    assert_replaced(out)


@posix
def test_sigterm_waits_for_the_last_move_and_the_next_run_removes_what_it_left(out):
    signalled(out, 3, signal.SIGTERM)
    assert read(out).items() >= whole(NEW).items()
    (out / ".sparkport-of-0.2.0").mkdir()
    (out / ".sparkport-of-0.2.0/copy").write_text("hidden")
    write(out, NEW)
    assert_replaced(out)


def test_an_empty_folder_is_filled_and_stays_the_same_folder(tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    monkeypatch.chdir(tmp_path)
    write(Path(), OLD, None)
    assert read(Path()) == whole(OLD) and Path("lost+found").is_dir()
    with pytest.raises(SparkportError, match="not empty"):
        write(Path(), OLD, None)


@posix
def test_a_link_to_an_empty_folder_is_followed_and_a_broken_one_refused(tmp_path):
    (tmp_path / "link").symlink_to("real")
    with pytest.raises(SparkportError, match="not a writable folder"):
        write(tmp_path / "link", OLD)
    (tmp_path / "real").mkdir()
    write(tmp_path / "link", OLD)
    assert read(tmp_path / "real") == whole(OLD)
