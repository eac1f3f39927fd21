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
from tests.tiny import SMOL, write_checkpoint

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need a device, a cluster, a packed checkpoint or a client, and have tests of their own.
NOT_RUN = re.compile(r"://|--source|^sparkport serve")
SHORT = ["--quick", "--context", "256"]
FINDS_A_FAULT = "--soc 8gen1"


def commands(page):
    text = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S)).replace("\\\n", " ")
    lines = (shlex.split(part, comments=True) for line in text.splitlines() for part in line.split(" && "))
    ours = (["sparkport"], ["python", "-m", "export.spark"], ["python", "samples/chat.py"])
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


@pytest.fixture(scope="module")
def given(cli, tmp_path_factory):
    """What the guides take the reader to have already. A tiny model stands in for each real one."""
    import pyarrow.parquet

    from tests.models.test_adapter import train

    folder = tmp_path_factory.mktemp("given")
    model = write_checkpoint(folder / "base", "llama", num_hidden_layers=6)
    train(model, folder / "lora")
    shutil.copytree(model, folder / "my-model")
    shutil.copy(model / "config.json", folder)
    write_checkpoint(folder / "spark-tiny")
    shutil.copytree(model, folder / "MODEL")
    for name in ("wiki.txt", "held-out.txt"):
        shutil.copy(ROOT / "validate/texts/english.txt", folder / name)
    assert cli("build", "--model", model, "--quick", "--out", folder / "BUNDLE").status == 0
    for name in ("smol", "out/smol-w8", "out/smol-w4"):
        shutil.copytree(folder / "BUNDLE", folder / name)
    (folder / "cases.json").write_text(json.dumps([{"prompt": "Hello", "expect": "Hi", "max_tokens": 4}]))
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
def test_a_guides_commands_run_in_order(cli, emulator, given, monkeypatch, tmp_path, page):
    monkeypatch.chdir(shutil.copytree(given, tmp_path / "reader"))
    monkeypatch.setattr("sys.stdin", io.StringIO())
    stand_ins = {SMOL: str(given / "base"), "$M": str(given / "base"), "samples/chat.py": str(ROOT / "samples/chat.py")}
    for line in commands(page):
        if NOT_RUN.search(written := " ".join(line)):
            continue
        words = [stand_ins.get(word, word) for word in line]
        words += ["--max-tokens", "4"] * (line[1] == "generate")  # random weights never stop
        words += SHORT * (
            line[1] in ("build", "compare") and "--model" in line and not {"--context", "--text"} & {*line}
        )
        if line[0] == "python":
            subprocess.run([sys.executable, *words[1:]], input=b"", check=True)
        elif line[1] == "gate" and line[2] in ("smol", "BUNDLE"):  # nor can they answer a question
            checks = cli(*words[1:], "--cases", "cases.json", "--json").json["checks"]
            assert [check["name"] for check in checks if not check["passed"]] == ["chat"], written
        else:
            run = cli(*words[1:])
            assert run.status == (FINDS_A_FAULT in written), (written, run.out, run.err)
