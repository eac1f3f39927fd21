import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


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


@pytest.mark.parametrize("name", ["models", "runtime"])
def test_a_users_file_that_shadows_a_package_is_named(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("raise SystemExit('the user file ran')")
    done = python("-m", "export.spark", cwd=tmp_path)
    assert done.returncode == 2 and f"{name}.py shadows" in done.stderr and "Traceback" not in done.stderr


def test_an_unknown_back_end_or_flag_is_bad_input(cli, fp32_bundle):
    assert cli("eval", fp32_bundle, "--backend", "gpu").refused("gpu", "qnn")
    assert cli("export", "--gelu", "fast").status == 2


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(checkpoint, tmp_path, form):
    source = f"git+file://{ROOT}"
    if form == "wheel":
        clean = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "out", "*.egg-info"))
        assert python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, clean).returncode == 0
        [source] = tmp_path.glob("*.whl")
    assert python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source).returncode == 0
    program = (
        "import sys; sys.path.insert(0, 'site'); import calibration; assert '/site/' in calibration.__file__;"
        "from sparkport.__main__ import main; main()"
    )
    for arguments in (
        ["build", "--model", checkpoint, "--quick", "--context", 32, "--out", "b"],
        ["verify", "b", "--backend", "qnn"],
    ):
        done = python("-c", program, *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
