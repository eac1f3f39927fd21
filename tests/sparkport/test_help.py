import re
import shlex

import pytest
import typer

from sparkport.calibration.recipe import METHODS
from sparkport.commands import app
from sparkport.models.source import DEFAULT_MODEL
from sparkport.runtime.npu.chips import CHIPS
from tests.tiny import write_checkpoint

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def help_of(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    return lambda *command: cli(*command, "--help").out


def unwrapped(text):
    return " ".join(re.sub(r"-\n +", "-", text).split())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_with_every_flag_whole_and_no_python_type(help_of, name):
    text = help_of(name)
    options = [option for option in COMMANDS[name].params if option.param_type_name == "option" and not option.hidden]
    assert {flag for option in options for flag in option.opts} <= set(re.split(r"[\s,]+", text))
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"…|<(bool|str|int|float|path|list)", text)


def test_the_program_lists_every_command_with_its_whole_sentence(help_of):
    text = unwrapped(help_of())
    assert all(f"{name} {unwrapped(command.help)}" in text for name, command in COMMANDS.items())
    assert "--version" in text and "<bool>" not in text


def test_the_program_leads_with_the_path_to_an_app_and_ends_with_debugging(help_of):
    listed = re.findall(r"^  ([a-z][a-z-]+)  ", help_of(), re.MULTILINE)
    assert listed[:3] == ["build", "gate", "package"] and listed.index("bisect") > listed.index("eval")


def test_the_next_command_that_a_slice_prints_runs_as_it_is(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = cli("export", "--model", checkpoint, "--layers", "0:1", "--context", 16, "--out", "it's a slice").out
    assert "layers_0_1_decode.onnx" in out
    assert "Logits SNR" in cli(*shlex.split(out.splitlines()[-1].partition(": sparkport ")[2])).out


def test_build_groups_its_flags_and_names_the_choices(help_of):
    sections = dict(re.findall(r"^(\w[\w ]*):\n((?: .*\n)+)", help_of("build"), re.MULTILINE))
    sections = {heading: unwrapped(text) for heading, text in sections.items()}
    assert "--gelu exact|tanh|sigmoid" in sections["Graphs"] and "[default: 1024]" in sections["Graphs"]
    assert DEFAULT_MODEL in sections["Source model"]
    assert all(method in sections["Quantisation"] for method in METHODS)
    assert all(chip.key in sections["Options"] for chip in CHIPS)


@pytest.mark.parametrize(("architecture", "saves"), [("llama", False), ("spark", True)])
def test_a_kv_saving_is_shown_only_where_there_is_one(cli, tmp_path, architecture, saves):
    model = write_checkpoint(tmp_path / "m", architecture, num_hidden_layers=1)
    out = cli("export", "--model", model, "--context", 32, "--out", tmp_path / "b").out
    assert "KV cache at 16 bits" in out and ("saved" in out) == saves


def test_calibrating_on_too_few_activations_suggests_text(cli, make, checkpoint, tmp_path):
    layer = "--model", checkpoint, "--layers", "0:1", "--context", 16
    assert cli("capture", *layer, "--samples", 3, "--out", tmp_path / "acts.npz").status == 0
    run = cli("calibrate", make("export", *layer), "--acts", tmp_path / "acts.npz", "--out", tmp_path / "b")
    assert "without smooth" in run.out and "--text" in run.out
