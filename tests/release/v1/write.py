"""Write files.tar.xz and surface.json with release 0.1.0 (commit 4f53c6d), on x86-64 Linux.

    python tests/release/v1/write.py CHECKOUT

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
from sparkport.commands import app  # noqa: E402
from tests.conftest import run_cli  # noqa: E402
from tests.tiny import write_checkpoint  # noqa: E402

TOKENS = [0, 17, 250, 99, 3, 281, 42, 42, 160, 7, 299, 120, 64, 201]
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
LAST = "tokens finish prompt_tokens reused_tokens prefill_tokens_per_second decode_tokens_per_second tokens_per_pass"


def run(line):
    result = run_cli(*line.split(), "--json")
    assert result.status == 0 or line.startswith(("gate", "diff-hashes", "bisect clipped")), (line, result.err)
    return result.json


def make(line, name):
    run(f"{line} --out {name}")
    manifest = Path(name, "manifest.json")
    manifest.write_text(manifest.read_text().replace(str(Path("source").resolve()), "/models/source"))


def write_files():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "sliding_window": 6}
    write_checkpoint("source", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"], **sizes)
    Path("recipe.toml").write_text(RECIPE)
    Path("cases.json").write_text('[{"name": "greeting", "prompt": "Hi", "expect": "Hello", "max_tokens": 4}]\n')
    logits = {"tokens": np.array(TOKENS)}
    for recipe, flags in BUNDLES.items():
        make(f"build --model source --recipe {recipe} --context 32 --chunk 8 {flags}", recipe)
        with sparkport.load(recipe) as model:
            logits |= {f"{recipe}_prefill": model.logits(TOKENS), f"{recipe}_decode": model.logits(TOKENS, False)}
    np.savez("logits.npz", **logits)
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
    for name, line in surface.RUNS.items():
        with contextlib.chdir(shutil.copytree(".", f"../{name}")):
            keys[name] = sorted(surface.json_keys(run(line)))
    for name, line in surface.BUILDS.items():
        run(f"{line} --out new/{name}")
        ports[name] = surface.graph_ports(Path("new", name))
    with sparkport.load("fp32") as model:
        functions = {"load": sparkport.load, "logits": model.logits, "generate": model.generate}
        python = {name: surface.keywords(function) for name, function in functions.items()}
    python["last"] = [*LAST.split(), "where"]
    return {"commands": surface.command_lines(app), "json": keys, "python": python, "ports": ports}


if __name__ == "__main__":
    assert Path(sparkport.__file__).is_relative_to(RELEASE)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SPARKPORT_CACHE"] = f"{scratch}/cache"
        Path(scratch, "files").mkdir()
        with contextlib.chdir(Path(scratch, "files")):
            write_files()
            pack()
            (HERE / "surface.json").write_text(json.dumps(describe(), indent=1) + "\n")
