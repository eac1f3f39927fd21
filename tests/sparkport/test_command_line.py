import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import models, runtime, validate
from sparkport import api
assert "/site/" in api.__file__ and models.MINE and runtime.MINE and validate.MINE
made = api.build(model={model!r}, quick=True, context=32, out="b")
assert api.evaluate(made.bundle, windows=1, backend="qnn").kl < 0.01
assert api.gate(made.bundle).checks and api.report(made.bundle).report.exists()
"""


def python(*arguments, cwd=ROOT, executable=sys.executable):
    return subprocess.run([executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)


def imported(done):
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_help_and_export_import_neither_torch_nor_transformers(checkpoint, tmp_path):
    helped = python("-X", "importtime", "-m", "sparkport", "--help")
    exported = python(
        "-X", "importtime", "-m", "export.spark", "--model", checkpoint, "--layers", "0:2", "--json", cwd=tmp_path
    )
    assert "calibrate" in helped.stdout and "typer" in imported(helped)
    assert json.loads(exported.stdout)["bundle"] == str(tmp_path / "out" / "tiny-0-2-fp32")
    assert not {"torch", "transformers"} & (imported(helped) | imported(exported))


def test_an_unknown_back_end_or_flag_is_bad_input(cli, fp32_bundle):
    assert cli("eval", fp32_bundle, "--backend", "gpu").refused("gpu", "qnn")
    assert cli("export", "--gelu", "fast").status == 2


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(checkpoint, tmp_path, monkeypatch, form):
    source = f"git+file://{ROOT}"
    if form == "wheel":
        clean = shutil.copytree(
            ROOT, tmp_path / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "out", "*.egg-info")
        )
        assert python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, clean).returncode == 0
        [source] = tmp_path.glob("*.whl")
    assert python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source).returncode == 0
    site, program = tmp_path / "site", PROGRAM.format(model=str(checkpoint))
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "export", "sparkport"}
    for name in ("models", "runtime", "validate", "calibration"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(site))
    for arguments in (["-c", program], ["-m", "export.spark", "--model", checkpoint, "--layers", "0:1"]):
        done = python(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
