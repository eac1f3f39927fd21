"""The main job with every dependency at the lowest version that pyproject.toml allows. torch stays as installed."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("emulator")]


def floors():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    wanted = [need for need in needs if need.name != "torch" and (not need.marker or need.marker.evaluate())]
    return {need.name: next(bound.version for bound in need.specifier if bound.operator == ">=") for need in wanted}


@pytest.fixture(scope="module")
def lowest(tmp_path_factory):
    """Runs Python with those versions ahead of the installed ones."""
    folder = tmp_path_factory.mktemp("lowest")
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--only-binary=:all:", "--target", folder]
    done = subprocess.run([*command, *map("==".join, floors().items())], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}

    def run(*arguments):
        done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_main_job(lowest, checkpoint, tmp_path):
    versions = json.loads(lowest("-m", "sparkport", "doctor", "--json"))["versions"]
    assert all(versions[name].startswith(floors()[name]) for name in ("numpy", "onnxruntime", "transformers"))
    bundle, sizes = tmp_path / "bundle", ["--context", 48, "--chunk", 16, "--draft", 4, "--calibration-tokens", 2048]
    (cases := tmp_path / "cases.json").write_text(json.dumps([{"prompt": "Hi", "expect": ".", "max_tokens": 4}]))
    commands = [
        ["--help"],
        ["build", "--help"],
        ["build", "--model", checkpoint, *sizes, "--soc", "8elite", "--out", bundle],
        ["export", "--model", checkpoint, "--layers", "0:1", "--simplify", "--out", tmp_path / "layer.onnx"],
        ["generate", bundle, "--prompt", "Hello", "--max-tokens", 2, "--backend", "qnn"],
        ["gate", bundle, "--cases", cases],
        ["report", bundle, "--out", tmp_path / "report.html"],
    ]
    script = f"""
from sparkport.__main__ import main
for command in {[list(map(str, command)) for command in commands]}:
    try:
        main(command)
    except SystemExit as end:
        assert (end.code or 0) == (command[0] == "gate"), command
"""
    lowest("-c", script)
    checks = json.loads((bundle / "validation.json").read_text())["checks"]
    assert [check["name"] for check in checks if not check["passed"]] == ["chat"]  # random weights answer nothing


def test_the_oldest_onnxruntime_loads_what_the_installed_one_compiled(lowest, make, checkpoint, tmp_path):
    bundle = make("build", "--model", checkpoint, "--layers", "0:1", "--context", 16, "--quick", "--soc", "8gen1")
    result = lowest("-m", "sparkport", "verify", bundle, "--backend", "qnn", "--out", tmp_path / "out.json", "--json")
    assert json.loads(result)["hidden_snr_db"] >= 25
