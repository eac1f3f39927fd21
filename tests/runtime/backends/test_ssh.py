"""A real ssh client and server, with the real emulator behind them."""

import ast
import os
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest

from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.ssh import connection, supervisor
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.generate.model import Model
from tests.runtime.backends.graphs import TOKENS, assert_same, processes_in, samples, write_graph
from tests.runtime.backends.sshd import write_python


def test_a_bundle_gives_what_local_qnn_gives_bit_for_bit(server, small_bundle, local, local_logits):
    bundle = Bundle(small_bundle)
    here = Model(bundle, local)
    with open_backend("ssh://board") as backend:  # a name that only the user's config knows
        assert (backend.device.backend, backend.device.where) == ("ssh://board", "emulated")
        there = Model(bundle, backend)
        sent = backend.sent_bytes
        assert 0 < sent < sum(record.bytes for name, record in bundle.manifest.files.items()) - 100_000
        assert list(there.generate_tokens(TOKENS, 4)) == list(here.generate_tokens(TOKENS, 4))
        np.testing.assert_array_equal(there.logits(TOKENS), local_logits)
        [forced] = forced_logits(bundle, backend, [TOKENS])
        np.testing.assert_array_equal(forced[-len(TOKENS) :], local_logits)
        assert backend.sent_bytes == sent


def test_odd_names_stay_text_and_only_changed_files_are_sent(server, graph, local, tmp_path, monkeypatch):
    parent = tmp_path / "a 'b' \"c\" $(touch pwned); `touch pwned`"
    monkeypatch.setenv("SPARKPORT_SSH_DIR", str(parent))
    monkeypatch.setenv("SPARKPORT_SSH_PYTHON", str(write_python(tmp_path / "the $(touch pwned) python")))
    batch = samples(2)
    with open_backend(server.backend) as backend:
        assert_same(backend.run(graph, batch), local.run(graph, batch))
        assert backend.sent_bytes == graph.path.stat().st_size + graph.data[0].stat().st_size
        changed, before = write_graph(tmp_path / "changed", seed=1), backend.sent_bytes
        assert_same(backend.run(changed, batch), local.run(changed, batch))
        assert backend.sent_bytes - before == changed.data[0].stat().st_size
    assert [path.name for path in parent.iterdir()] == [".sparkport"]
    assert not list(tmp_path.rglob("pwned"))


def test_a_dropped_connection_keeps_its_results_and_a_rerun_goes_on(server, graph, local, monkeypatch):
    batch, runs = samples(5), []

    def counting(backend, drop_at=None):
        call = backend._worker.call

        def counted(doing, method, *arguments):
            runs.extend([method] * (method == "run"))
            if method == "run" and len(runs) == drop_at:
                backend._worker._process.kill()
            return call(doing, method, *arguments)

        monkeypatch.setattr(backend._worker, "call", counted)
        return backend

    with pytest.raises(BackendError, match=r"(?s)connection dropped.*results so far are kept"):  # noqa: SIM117
        with counting(open_backend(server.backend), drop_at=4) as backend:
            backend.run(graph, batch[:2])
            backend.run(graph, batch[2:])
    runs.clear()
    with counting(open_backend(server.backend)) as backend:
        assert_same(backend.run(graph, batch), local.run(graph, batch))
        assert (len(runs), backend.sent_bytes) == (2, 0)


def test_a_hung_worker_is_ended_on_both_sides(server, graph):
    with open_backend(server.backend) as backend:
        [worker] = processes_in(server.home)
        worker.send_signal(signal.SIGSTOP)
        backend._worker.limit = 1
        with pytest.raises(BackendError, match=r"no answer for 1 s.*SPARKPORT_TIMEOUT"):
            backend.run(graph, samples(1))


def test_a_full_device_says_so_and_keeps_no_half_file(server, graph):
    with open_backend(server.backend) as backend:
        [worker] = processes_in(server.home)
        worker.rlimit(psutil.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(BackendError, match="disk is full"):
            backend.run(write_graph(graph.path.parent, seed=2), samples(1))
    assert not list(server.home.rglob("*.part"))


def test_the_supervisor_ends_the_worker_when_the_host_falls_silent():
    script = (
        "import subprocess, sys; from runtime.backends.ssh.supervisor import _relay;"
        "worker = subprocess.Popen(['cat'], stdin=subprocess.PIPE); _relay(worker, 1);"
        "print(worker.poll(), flush=True); worker.kill(); import os; os._exit(0)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.wait(60) == 0  # though its input is still open
        assert process.stdout.read() == b"None\n"


@pytest.mark.parametrize(
    ("client", "words"),
    [
        ({"known_hosts": "no_hosts"}, "host key is not known"),
        ({"known_hosts": "other_hosts"}, "host key has changed"),
        ({"key": "stranger"}, "refused the login"),
    ],
)
def test_keys_are_checked(server, monkeypatch, client, words):
    monkeypatch.setenv("SPARKPORT_SSH", server.client(**client))
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(BackendError, match=words):
        open_backend(server.backend)


def test_no_server(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(BackendError, match="does not answer"):
            open_backend(f"ssh://127.0.0.1:{closed.getsockname()[1]}")


def test_a_device_is_told_what_to_install(server, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("SPARKPORT_SSH_PYTHON", str(write_python(tmp_path / "bare", packages=False)))
    run = cli("doctor", "--backend", server.backend)
    assert run.status == 1 and "needs jinja2>=" in run.out and '"onnxruntime-qnn>=2.7"' in run.out
    monkeypatch.setenv("SPARKPORT_SSH_PYTHON", str(tmp_path / "none"))
    with pytest.raises(BackendError, match=r"needs the Python .*none"):
        open_backend(server.backend)
    python = server.folder / "bin/python3"
    hidden = shutil.move(python, tmp_path / "hidden")
    try:
        with pytest.raises(BackendError, match="has no python3 or python"):
            open_backend(server.backend)
    finally:
        shutil.move(hidden, python)


def test_a_device_whose_library_is_too_new_is_told_so(server, monkeypatch):
    monkeypatch.setattr(connection, "NEEDS", ("numpy>=1,<2", "rich>=1,<999"))
    with pytest.raises(BackendError, match=r"needs numpy>=1,<2\."):
        open_backend(server.backend)


@pytest.mark.parametrize("address", ["", "-oProxyCommand=x", "a b", "h;x", "$(x)", "-u@h", "h:0", "h:99999", "h/path"])
def test_a_bad_address_never_reaches_ssh(address, monkeypatch):
    monkeypatch.setenv("SPARKPORT_SSH", os.devnull)
    with pytest.raises(SparkportError, match="is not an address"):
        open_backend(f"ssh://{address}")


def test_advice_for_windows_and_its_paths():
    advice = connection.remedy("numpy>=2", f"{supervisor.PLACE}nt C:\\Users\\Zoë B\\.sparkport\r\n")
    assert 'pushd "C:\\Users\\Zoë B\\.sparkport"\n' in advice and r".\venv\Scripts\pip install" in advice
    command = r""""C:\Program Files\ssh.exe" -F C:\me\#config"""
    assert connection.split_command(command, "nt") == [r"C:\Program Files\ssh.exe", "-F", r"C:\me\#config"]
    assert connection.split_command(r"ssh -F my\ config", "posix") == ["ssh", "-F", "my config"]


def test_the_device_needs_what_the_project_does():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert set(connection.NEEDS) <= {need.split(";")[0] for need in project["dependencies"]}


def test_the_supervisor_parses_on_an_old_python():
    assert ast.parse(Path(supervisor.__file__).read_text(), feature_version=(3, 6)).body


def test_the_worker_imports_only_what_a_device_is_asked_to_install():
    absent = ["filelock", "onnx", "onnx_ir", "psutil", "scipy", "torch", "transformers", "typer"]
    modules = "sparkport.runtime.backends.worker.service, sparkport.runtime.backends.worker.sessions"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
