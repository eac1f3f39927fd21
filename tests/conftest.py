import contextlib
import io
import json
import os
import platform
import sys
from dataclasses import dataclass

import pytest

from tests.tiny import write_checkpoint

SMALL = ("--context", 48, "--chunk", 16, "--draft", 4)


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out)

    def refused(self, *words):
        """Exit status 2, and one message that has all of `words`."""
        assert self.status == 2, (self.status, self.out, self.err)
        assert self.err.count("error: ") == 1 and "Traceback" not in self.err, self.err
        assert all(str(word) in self.err for word in words), self.err
        return True


def run_cli(*arguments):
    from sparkport.__main__ import main

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as end:
        main([str(argument) for argument in arguments])
    return Run(end.value.code or 0, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["SPARKPORT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def cli():
    return run_cli


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source") / "tiny")


@pytest.fixture(scope="session")
def make(tmp_path_factory):
    """Run a command that writes a bundle, and return its folder."""

    def make(*arguments):
        out = tmp_path_factory.mktemp("made") / "bundle"
        run = run_cli(*arguments, "--out", out)
        assert run.status == 0, run.err
        return out

    return make


@pytest.fixture(scope="session")
def fp32_bundle(make, checkpoint):
    return make("build", "--model", checkpoint, "--recipe", "fp32", *SMALL)


@pytest.fixture(scope="session")
def w8_bundle(make, checkpoint):
    return make("build", "--model", checkpoint, "--calibration-tokens", 2048, *SMALL)


@pytest.fixture(scope="session")
def w4_bundle(make, checkpoint):
    return make("build", "--model", checkpoint, "--recipe", "w4a16", "--calibration-tokens", 2048, *SMALL)


@pytest.fixture(scope="session")
def emulator():
    if (sys.platform, platform.machine()) not in (("linux", "x86_64"), ("win32", "AMD64")):
        pytest.skip("the NPU emulator runs on x86-64 Linux and Windows only")
