"""What a plain install holds on each platform, and that a Snapdragon's is enough to check a bundle."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.saved_reference import Header, save_reference
from tests.runtime.backends.graphs import TOKENS

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
HEAVY = {"torch", "transformers", "onnxsim"}
PLATFORMS = {
    ("linux", "x86_64"): set(),
    ("win32", "AMD64"): set(),
    ("linux", "aarch64"): HEAVY,
    ("win32", "ARM64"): HEAVY,
    ("darwin", "arm64"): {"onnxruntime-qnn"},
}
WHEELS = {
    ("win32", "ARM64"): ["win_arm64"],
    ("linux", "aarch64"): [f"manylinux_2_{minor}_aarch64" for minor in range(17, 35)] + ["manylinux2014_aarch64"],
    ("darwin", "arm64"): ["macosx_14_0_arm64"],
}


def needs(system, machine):
    environment = {"sys_platform": system, "platform_machine": machine}
    return [r for r in map(Requirement, PROJECT["dependencies"]) if not r.marker or r.marker.evaluate(environment)]


@pytest.mark.parametrize("platform", PLATFORMS, ids="-".join)
def test_what_each_platform_leaves_out(platform):
    everything = {Requirement(need).name for need in PROJECT["dependencies"]}
    assert everything - {need.name for need in needs(*platform)} == PLATFORMS[platform]


@pytest.mark.slow
@pytest.mark.parametrize("platform", WHEELS, ids="-".join)
def test_it_resolves_to_wheels(platform, tmp_path):
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--only-binary=:all:", "-q"]
    command += ["--target", tmp_path, "--python-version=3.12", "--report=-"]
    command += [f"--platform={tag}" for tag in WHEELS[platform]] + [f"{r.name}{r.specifier}" for r in needs(*platform)]
    if platform[0] == "darwin":
        # pip reads the dependencies' own markers for this machine, and would ask for torch's CUDA wheels.
        command.append("--no-deps")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    names = {item["metadata"]["name"].lower().replace("_", "-") for item in json.loads(done.stdout)["install"]}
    assert not names & PLATFORMS[platform] and ("torch" in names or "onnxruntime-qnn" in names)


def test_a_bundle_is_checked_and_run_without_torch(small_bundle, tmp_path):
    bundle, saved = Bundle(small_bundle), tmp_path / "reference"
    tokens = TOKENS
    header = Header(kind="eval", source_sha256=bundle.manifest.source.sha256, layers=bundle.settings.layers, text="")
    logits = np.random.default_rng(0).normal(size=(len(tokens), bundle.spec.vocab)).astype(np.float32)
    save_reference(saved, header, {"windows": np.array([tokens]), "logits.0": logits})
    commands = [
        ["eval", small_bundle, "--reference", saved],
        ["verify", small_bundle, "--reference", saved, "--out", tmp_path / "parity.json"],
        ["generate", small_bundle, "--raw", "--prompt", "the", "--max-tokens", 2],
        ["bench", small_bundle, "--runs", 1],
        ["doctor", "--backend", "cpu"],
    ]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({sorted(HEAVY)}))
from sparkport.__main__ import main
for command in {[list(map(str, command)) for command in commands]}:
    try:
        main(command)
    except SystemExit as end:
        assert not end.code, command
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
