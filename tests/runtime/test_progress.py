import contextlib
import io
from types import SimpleNamespace

import pytest

from sparkport.runtime import progress
from sparkport.runtime.progress import note, track


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_log_gets_the_elapsed_and_remaining_time_now_and_then(clock, capsys):
    for _ in track(range(6), "Layers"):
        clock.now += 6
    assert capsys.readouterr().err.splitlines() == [
        "Layers: 2 of 6, 0:00:12 elapsed, about 0:00:24 left",
        "Layers: 4 of 6, 0:00:24 elapsed, about 0:00:12 left",
        "Layers: 6 of 6, 0:00:36 elapsed",
    ]


def test_bars_nest_on_a_terminal_and_leave_standard_output_alone(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    with contextlib.redirect_stderr(Terminal()) as terminal:
        monkeypatch.setattr(progress, "_console", progress.Console(stderr=True, width=100))
        for outer in track("ab", "[/bold]Rows"):
            for inner in track("xy", "Slices"):
                print(outer + inner)
                note("Warning: once")
    assert capsys.readouterr().out.split() == ["ax", "ay", "bx", "by"]
    shown = terminal.getvalue()
    assert "[/bold]Rows" in shown and "Slices" in shown and "1 of 2, 0:00:0" in shown and " left" in shown
    assert shown.count("Warning: once") == 1


def test_a_warning_is_not_repeated_at_once_and_other_messages_are(clock, capsys):
    for message in ("Warning: a", "Go on?", "Warning: b", "Warning: a", "Go on?"):
        note(message)
    with contextlib.redirect_stderr(io.StringIO()) as other_reader:
        note("Warning: b")
    clock.now += 3600
    note("Warning: a")
    assert capsys.readouterr().err.splitlines() == ["Warning: a", "Go on?", "Warning: b", "Go on?", "Warning: a"]
    assert other_reader.getvalue() == "Warning: b\n"


def test_a_terminal_does_not_obey_a_note(capsys):
    note("a\x1b[2Jb")
    assert capsys.readouterr().err == "a\\x1b[2Jb\n"
