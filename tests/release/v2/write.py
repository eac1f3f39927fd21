"""Write files.tar.xz and surface.json with release 0.2.0 (commit b3f82e0), on x86-64 Linux.

    python tests/release/v2/write.py CHECKOUT

They stand for what users hold. If a test of them fails, fix the code: never write them with a later version.
"""

import contextlib
import json
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
RELEASE = Path(sys.argv[1]).resolve()
sys.path[:0] = [str(RELEASE), str(HERE.parent)]
sys.dont_write_bytecode = True
os.environ |= {"PYTHONPATH": str(RELEASE), "PYTHONDONTWRITEBYTECODE": "1"}

import surface  # noqa: E402

import sparkport  # noqa: E402
from sparkport import api  # noqa: E402
from sparkport.calibration.draft_table import add_draft_table  # noqa: E402
from sparkport.commands import app  # noqa: E402
from sparkport.runtime.bundle.bundle import Bundle  # noqa: E402
from tests.conftest import run_cli  # noqa: E402
from tests.outliers import plant_outliers  # noqa: E402
from tests.tiny import write_checkpoint  # noqa: E402

TOKENS = [0, 17, 250, 99, 3, 281, 42, 42, 160, 7, 299, 120, 64, 201]
# Token 0 is the stored first token. In the model with outliers it is huge wherever it stands.
OPENINGS = {"stored": [0, 17, 250, 99, 3], "other": [120, 64, 201, 17, 250], "twice": [0, 0, 17, 250, 99]}
BUNDLES = {
    "fp32": "--cache-layout ring --draft 4",
    "fp16": "--cache-layout roll --draft 0",
    "w8a16": "--cache-layout ring --draft 4 --calibration-tokens 2048",
    "w4a16": "--cache-layout roll --draft 4 --calibration-tokens 2048",
}
RECIPE = """\
version = 1
base = "w4a16"
kv_bits = 16
tokens = 128

[methods]
rotate = true
smooth = false
first_token = true
gptq = false
fit_outputs = false
balance_keys = true
mix_product = false
pad_rows = true

[[override]]
stages = "layer*.down_proj"
bits = 8

[[override]]
stages = "layer1.mlp_*"
headroom = 4.0
"""
METHODS = "logits scores generate chat tokenize decode"
LAST = "tokens finish prompt_tokens reused_tokens prefill_tokens_per_second decode_tokens_per_second tokens_per_pass"


def run(line):
    result = run_cli(*line.split(), "--json")
    assert result.status == 0 or line.startswith(("gate", "diff-hashes", "bisect clipped")), (line, result.err)
    return result.json


def make(line, name):
    run(f"{line} --out {name}")
    manifest = Path(name, "manifest.json")
    manifest.write_text(manifest.read_text().replace(str(Path.cwd()), "/models"))


def write_openings():
    """Write what depends on the stored first token: bundles with anchors, their packages, and their results."""
    for recipe in ("w8a16", "w4a16"):
        line = f"build --model outliers --recipe {recipe} --context 32 --chunk 8 {BUNDLES[recipe]}"
        make(line, f"outliers-{recipe}")
    add_draft_table(Bundle("outliers-w8a16"), 512)  # by default, a vocabulary this small gets none
    assert Path("outliers-w4a16/anchors.safetensors").exists()
    run("package outliers-w8a16 --cpu --out package")
    # This chip shares no weights, so the emulator can load its binaries.
    make("build --model source --context 32 --chunk 8 --draft 0 --kv-bits 8 --quick --soc 8gen1", "whole")
    run("package whole --format bundle --out cut")
    shutil.rmtree("whole")
    run("gate package")
    results = {name: np.array(tokens) for name, tokens in OPENINGS.items()}
    for bundle in ("w8a16", "w4a16", "outliers-w8a16", "outliers-w4a16"):
        with sparkport.load(bundle) as model:
            results |= {f"{bundle}_{name}": model.logits(tokens) for name, tokens in OPENINGS.items()}
    with sparkport.load("cut", "qnn") as model:
        results["cut_stored"] = model.logits(OPENINGS["stored"])
    results["package_tokens"], results["package_logits"] = surface.genai_loop("package", TOKENS, 8)
    np.savez("openings.npz", **results)


def write_files():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "sliding_window": 6}
    sizes |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    write_checkpoint("source", **sizes)
    plant_outliers(write_checkpoint("outliers", **sizes | {"hidden_size": 64}))
    Path("recipe.toml").write_text(RECIPE)
    Path("cases.json").write_text('[{"name": "greeting", "prompt": "Hi", "expect": "Hello", "max_tokens": 4}]\n')
    logits = {"tokens": np.array(TOKENS)}
    for recipe, flags in BUNDLES.items():
        make(f"build --model source --recipe {recipe} --context 32 --chunk 8 {flags}", recipe)
        with sparkport.load(recipe) as model:
            logits |= {f"{recipe}_prefill": model.logits(TOKENS), f"{recipe}_decode": model.logits(TOKENS, False)}
    np.savez("logits.npz", **logits)
    write_openings()
    shutil.copytree("w8a16", "compiled")
    run("compile compiled --soc 8elite")

    make(f"export {surface.LAYER}", "layer")
    run(f"capture {surface.LAYER} --samples 9 --out acts.npz")
    Path("tight.toml").write_text('[[override]]\nstages = "layer1.up_proj"\nheadroom = 0.1\n')
    make("build --model source --recipe tight.toml --context 32 --chunk 8 --draft 0 --calibration-tokens 64", "clipped")
    Path("tight.toml").unlink()

    windows = "--windows 1 --window-tokens 12"
    scores = run(f"eval w8a16 --model source {windows} --save-reference eval.reference")
    Path("eval.json").write_text(json.dumps(scores))
    run("verify w8a16 --model source --save-reference verify.reference --out export_parity.json")
    run("estimate w8a16")
    run(f"gate w8a16 --model source {windows} --cases cases.json --save-reference gate.reference")
    run("bisect w8a16 --model source --tokens 10 --out bisection.json")
    run("stages w8a16 --tokens 10 --hashes hashes.json")
    run("stages w4a16 --tokens 10 --hashes other-hashes.json")
    run("examples w8a16 --prompt Hi --out examples")
    shutil.move("examples/examples.json", "examples.json")
    shutil.rmtree("examples")


def pack():
    # Files of one name lie together, so that what bundles share is stored once.
    files = sorted((path for path in Path().rglob("*") if path.is_file()), key=lambda path: (path.name, path))
    with tarfile.open(HERE / "files.tar.xz", "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for path in files:
            local = (tempfile.gettempdir(), RELEASE, Path.home(), sys.prefix)
            assert not any(f"{place}/".encode() in path.read_bytes() for place in local), path
            entry = tarfile.TarInfo(path.as_posix())
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(entry, content)


def describe():
    keys, ports = {}, {}
    for name, line in (surface.RUNS | surface.RUNS_SINCE_V2).items():
        with contextlib.chdir(shutil.copytree(".", f"../{name}")):
            keys[name] = sorted(surface.json_keys(run(line)))
    for name, line in surface.BUILDS.items():
        run(f"{line} --out new/{name}")
        ports[name] = surface.graph_ports(Path("new", name))
    with sparkport.load("fp32") as model:
        python = {name: surface.keywords(getattr(model, name)) for name in METHODS.split()}
    python |= {"load": surface.keywords(sparkport.load), "last": [*LAST.split(), "where"]}
    described = {"commands": surface.command_lines(app), "json": keys, "python": python, "ports": ports}
    return described | {"api": surface.api_keywords(api), "http": surface.http_answers(api, "fp32")}


if __name__ == "__main__":
    assert Path(sparkport.__file__).is_relative_to(RELEASE)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SPARKPORT_CACHE"] = f"{scratch}/cache"
        Path(scratch, "files").mkdir()
        with contextlib.chdir(Path(scratch, "files")):
            write_files()
            pack()
            (HERE / "surface.json").write_text(json.dumps(describe(), indent=1) + "\n")
