import functools
import shutil
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def _unpacked(tmp_path_factory):
    @functools.cache
    def unpacked(release):
        folder = tmp_path_factory.mktemp(release)
        with tarfile.open(Path(__file__).parent / release / "files.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        return folder

    return unpacked


@pytest.fixture(params=["v1", "v2"])
def release(request):
    """v1 is release 0.1.0 and v2 is 0.2.0. A test of one alone parametrizes this name."""
    return request.param


@pytest.fixture
def frozen(_unpacked, release, tmp_path, monkeypatch):
    """Work in a copy of the files that a release wrote, since commands write into bundles."""
    monkeypatch.chdir(shutil.copytree(_unpacked(release), tmp_path / release))


@pytest.fixture
def run(cli, frozen):
    """Run a command line among those files, with --json."""
    return lambda line: cli(*line.split(), "--json")
