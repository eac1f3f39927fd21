"""The manual is true: its links lead somewhere, and its commands parse and run."""

import gzip
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from sparkport.commands import app
from tests.talking import answerable_case
from tests.tiny import SMOL, write_checkpoint

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need a device, a cluster, a packed checkpoint or a client, and have tests of their own.
NOT_RUN = re.compile(r"://|--source|^sparkport serve")
SHORT = ["--quick", "--context", "256"]
FINDS_A_FAULT = "--soc 8gen1"


def commands(page):
    text = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S)).replace("\\\n", " ")
    lines = (shlex.split(part, comments=True) for line in text.splitlines() for part in line.split(" && "))
    ours = (["sparkport"], ["python", "-m", "export.spark"])
    return [[word for word in line if word != "&"] for line in lines if any(line[: len(o)] == o for o in ours)]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_flags_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    for _, name, *words in (line for line in commands(page) if line[0] == "sparkport"):
        flags = {flag for one in get_command(app).commands[name].params for flag in one.opts + one.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= flags, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_files_and_benchmarks_that_a_page_names_exist(page):
    text, folders = page.read_text("utf-8"), "calibration|export|models|runtime|validate|tests|sparkport"
    named = re.findall(rf"[` ]((?:{folders})/[\w/.]*)`", text)
    named += [f"benchmarks/{name}.py" for name in re.findall(r"benchmarks\.([a-z_]+)", text)]
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.fixture(scope="module")
def readers_folder(cli, emulator, tmp_path_factory):
    """What the guides take the reader to have already. A tiny model stands in for each real one."""
    import pyarrow.parquet

    from tests.models.test_adapter import train

    folder = tmp_path_factory.mktemp("given")
    model = write_checkpoint(folder / "base", "llama", num_hidden_layers=6)
    answerable_case(model, folder / "cases.json")
    train(model, folder / "lora")
    shutil.copytree(model, folder / "my-model")
    shutil.copy(model / "config.json", folder)
    write_checkpoint(folder / "XHToken/Spark-X2.5-1.7B", num_hidden_layers=8)  # a folder wins over the repository
    shutil.copytree(model, folder / "MODEL")
    shutil.copy(ROOT / "validate/texts/english.txt", folder / "held-out.txt")
    assert cli("build", "--model", model, "--quick", "--out", folder / "BUNDLE").status == 0
    for name in ("smol", "out/smol-w8", "out/smol-w4"):
        shutil.copytree(folder / "BUNDLE", folder / name)
    assert cli("package", folder / "smol", "--soc", "8elite", "--out", folder / "smol-8elite").status == 0
    (folder / "data").mkdir()
    train_text, test_text = (
        (ROOT / "validate/texts" / name).read_text("utf-8") for name in ("english.txt", "code.txt")
    )
    pyarrow.parquet.write_table(pyarrow.table({"text": [train_text]}), folder / "data/train.parquet")
    (folder / "data/test.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": test_text}).encode()))
    assert cli("stages", folder / "BUNDLE", "--hashes", folder / "there.json").status == 0
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_a_guides_commands_run_in_order(cli, readers_folder, monkeypatch, tmp_path, page):
    monkeypatch.chdir(shutil.copytree(readers_folder, tmp_path / "reader"))
    monkeypatch.setattr("sys.stdin", io.StringIO())
    for line in commands(page):
        if NOT_RUN.search(written := " ".join(line)):
            continue
        words = [str(readers_folder / "base") if word == SMOL else word for word in line]
        words += ["--max-tokens", "4"] * (line[1] == "generate")  # random weights never stop
        words += ["--cases", "cases.json"] * (line[1:3] in (["gate", "smol"], ["gate", "BUNDLE"]))  # nor know Paris
        words += SHORT * (
            line[1] in ("build", "compare") and "--model" in line and not {"--context", "--text"} & {*line}
        )
        if line[0] == "python":
            subprocess.run([sys.executable, *words[1:]], input=b"", check=True)
        else:
            run = cli(*words[1:])
            assert run.status == (FINDS_A_FAULT in written), (written, run.out, run.err)
