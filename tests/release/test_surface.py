"""What release 0.1.0 offered is still there. Later releases may add to it."""

from pathlib import Path

import pytest

import sparkport
from sparkport.commands import app
from tests.release import surface

RELEASED = surface.read_json(Path(__file__).parent / "v1" / "surface.json")


def missing(released, now):
    return sorted(set(released) - set(now))


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_takes_the_released_flags_and_arguments(command):
    released, now = RELEASED["commands"][command], surface.command_lines(app)[command]
    assert not missing(released, now)
    for name, traits in released.items():
        assert not missing(traits.split(), now[name].split()), name
    assert all("optional" in now[name] for name in now.keys() - released.keys())


@pytest.mark.parametrize("name", RELEASED["json"])
def test_json_has_the_released_keys(run, request, name):
    if name in surface.NEED_QNN:
        request.getfixturevalue("emulator")
    assert not missing(RELEASED["json"][name], surface.json_keys(run(surface.RUNS[name]).json))


@pytest.mark.parametrize("name", RELEASED["ports"])
def test_graphs_have_the_released_ports(run, name):
    assert run(f"{surface.BUILDS[name]} --out new").status == 0
    released, now = RELEASED["ports"][name], surface.graph_ports(Path("new"))
    # Equal for each graph: an app would leave a further port unbound.
    assert {graph: now.get(graph) for graph in released} == released


def test_python_has_the_released_keywords_and_fields(frozen):
    released = RELEASED["python"]
    with sparkport.load("fp32") as model:
        for name, function in {"load": sparkport.load, "logits": model.logits, "generate": model.generate}.items():
            assert not missing(released[name], surface.keywords(function)), name
        assert all(isinstance(piece, str) for piece in model.generate("Hi", max_tokens=3))
        assert not missing(released["last"], dir(model.last))
        with pytest.raises(sparkport.SparkportError):
            model.logits([-1])
