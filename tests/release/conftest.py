import shutil
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def _unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v1")
    with tarfile.open(Path(__file__).parent / "v1" / "files.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def frozen(_unpacked, tmp_path, monkeypatch):
    """Work in a copy of the files that release 0.1.0 wrote, since commands write into bundles."""
    monkeypatch.chdir(shutil.copytree(_unpacked, tmp_path / "v1"))


@pytest.fixture
def run(cli, frozen):
    """Run a command line among those files, with --json."""
    return lambda line: cli(*line.split(), "--json")
