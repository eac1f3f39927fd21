"""These tests run sparkport in other platforms' Pythons, which `make test-platforms` sets up. None is hardware."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import Run
from tests.talking import answerable_case
from tests.tiny import write_checkpoint

ROOT = Path(__file__).parents[2]


class Platform:
    """A Python that works in a clone as Git for Windows makes it, in a folder with spaces and Chinese letters."""

    def __init__(self, name, folder):
        if "SPARKPORT_PLATFORMS" not in os.environ:
            pytest.skip("run by `make test-platforms`")
        self.launcher = Path(os.environ["SPARKPORT_PLATFORMS"], name).absolute()
        self.clone, self.work = folder / "我的 模型 ë" / "clone", folder / "我的 模型 ë"
        options = "-c", "core.symlinks=false", "-c", "core.autocrlf=true"
        subprocess.run(["git", "clone", "--quiet", *options, ROOT, self.clone], check=True)
        names = subprocess.run(
            ["git", "ls-files", "-mo", "--exclude-standard"], cwd=ROOT, capture_output=True, text=True
        )
        for name in (name for name in names.stdout.splitlines() if (ROOT / name).is_file()):
            (self.clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self.clone / name)
        write_checkpoint(self.work / "model", num_hidden_layers=1, layer_types=["full_attention"])
        answerable_case(self.work / "model", self.work / "cases.json")
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.environment["SPARKPORT_CACHE"] = "../cache"

    def start(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [self.launcher, *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=self.clone, env=self.environment, encoding="utf-8", errors="replace", **pipes
        )

    def python(self, *arguments, stdin=""):
        with self.start(*arguments) as process:
            out, err = process.communicate(stdin, timeout=3600)
        return Run(process.returncode, out, err)

    def ok(self, line, stdin=""):
        """Run a command of sparkport's with --json, and return its result."""
        run = self.python("-m", "sparkport", *line.split(), "--json", stdin=stdin)
        assert run.status == 0, run.out + run.err
        return json.loads(run.out)


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    return Platform("windows", tmp_path_factory.mktemp("windows"))


@pytest.fixture(scope="session")
def aarch64(tmp_path_factory):
    return Platform("aarch64", tmp_path_factory.mktemp("aarch64"))
