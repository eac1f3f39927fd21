"""What releases 0.1.0 and 0.2.0 offered is still there. Later releases may add to it."""

import inspect
from pathlib import Path

import pytest

import sparkport
from sparkport import api
from sparkport.commands import app
from tests.release import surface

RELEASED = {name: surface.read_json(Path(__file__).parent / name / "surface.json") for name in ("v1", "v2")}
LATEST = RELEASED["v2"]


def missing(released, now):
    # Speculation changes the speed and not the answer. It was on by default, and now is where it is faster.
    now = [{"speculate = None": "speculate = True"}.get(name, name) for name in now]
    return sorted(set(released) - set(now))


def test_commands_take_the_released_flags_and_arguments(release):
    commands = surface.command_lines(app)
    for command, released in RELEASED[release]["commands"].items():
        now = commands[command]
        assert not missing(released, now), command
        for name, traits in released.items():
            assert not missing(traits.split(), now[name].split()), (command, name)
        assert all("optional" in now[name] for name in now.keys() - released.keys()), command


@pytest.mark.parametrize(
    ("release", "name"),
    [("v2", name) for name in LATEST["json"]]
    + [pytest.param("v1", name, marks=pytest.mark.slow) for name in RELEASED["v1"]["json"]],
)
def test_json_has_the_released_keys(run, request, release, name):
    if name in surface.NEED_QNN:
        request.getfixturevalue("emulator")
    released = [*RELEASED[release]["json"][name], *RELEASED["v1"]["json"].get(name, [])]
    assert not missing(released, surface.json_keys(run((surface.RUNS | surface.RUNS_SINCE_V2)[name]).json))


@pytest.mark.parametrize("release", ["v2"])
@pytest.mark.parametrize("name", LATEST["ports"])
def test_graphs_have_the_released_ports(run, name):
    assert run(f"{surface.BUILDS[name]} --out new").status == 0
    now = surface.graph_ports(Path("new"))
    for released in (one["ports"][name] for one in RELEASED.values()):
        # Equal for each graph: an app would leave a further port unbound.
        assert {graph: now.get(graph) for graph in released} == released


def test_a_model_has_the_released_keywords_and_fields(frozen, release):
    released = RELEASED[release]["python"]
    with sparkport.load("fp32") as model:
        for name in released.keys() - {"last"}:
            function = sparkport.load if name == "load" else getattr(model, name)
            assert not missing(released[name], surface.keywords(function)), name
        assert all(isinstance(piece, str) for piece in model.generate("Hi", max_tokens=3))
        assert not missing(released["last"], dir(model.last))
        with pytest.raises(sparkport.SparkportError):
            model.logits([-1])


def test_the_api_has_the_released_functions_and_keywords():
    now = surface.api_keywords(api)
    for name, released in LATEST["api"].items():
        # A **parameter takes no argument by position, so a new keyword may come before it.
        gathering = tuple(f"{x} at " for x in [inspect.getfullargspec(inspect.unwrap(getattr(api, name))).varkw] if x)
        then, today = ([x for x in keywords if not x.startswith(gathering)] for keywords in (released, now[name]))
        assert not missing(then, today) and len(released) - len(then) <= len(gathering), name
        assert all(" = " in keyword for keyword in missing(today, then)), name


@pytest.mark.parametrize("release", ["v2"])
def test_routes_answer_with_the_released_status_and_keys(frozen):
    now = surface.http_answers(api, "fp32")
    for name, released in LATEST["http"].items():
        assert not missing(released, now[name]), name
