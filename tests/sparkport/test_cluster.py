"""`compare --cluster` on a real Dask scheduler and two worker processes, all on the loopback interface."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparkport import api
from sparkport.runtime.files import child_environment
from tests.tiny import write_checkpoint

pytestmark = pytest.mark.slow
pytest.importorskip("distributed")

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address, and each worker's process by its log."""
    started, contact = {}, tmp_path / "scheduler.json"
    (tmp_path / "elsewhere").mkdir()

    def start(name, *arguments):
        with (log := tmp_path / f"{name}.log").open("w") as file:
            command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK]
            options = {"cwd": tmp_path / "elsewhere", "env": child_environment(), "stdout": file, "stderr": file}
            started[log] = subprocess.Popen(command, **options)
        return log

    try:
        start("scheduler", "scheduler", "--port", 0, "--scheduler-file", contact)
        wait_for(lambda: contact.exists() and contact.read_text().rstrip().endswith("}"))
        address = json.loads(contact.read_text())["address"]
        flags = "--nthreads", 1, "--no-nanny", "--memory-limit", 0, "--local-directory", tmp_path
        logs = [start(f"worker{number}", "worker", address, *flags) for number in (1, 2)]
        wait_for(lambda: all("Registered to" in log.read_text() for log in logs))
        yield address, {log: started[log] for log in logs}
    finally:
        for process in started.values():
            process.kill()
            process.wait()


def test_the_rows_equal_a_local_runs_though_a_worker_is_killed_midway(cluster, tmp_path, monkeypatch, emulator):
    address, workers = cluster
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "tiny", num_hidden_layers=1)
    grid = {"vary": ["recipe=w8a16,w4a16", "gelu=exact,sigmoid"], "model": "tiny", "windows": 4}
    grid |= {"calibration_tokens": 2048, "context": 16, "chunk": 16, "draft": 0}
    local = api.compare(**grid, out="local")

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(api.compare, **grid, out="shared", cluster=address)
        victim = wait_for(lambda: running.done() or next((log for log in workers if "Building" in log.read_text()), 0))
        label = victim.read_text().partition("Building ")[2].partition("\n")[0]
        wait_for(lambda: list((tmp_path / "shared").glob(f".*{label.replace('=', '-').replace(' ', '_')}*")))
        workers.pop(victim).kill()
        shared = running.result(600)

    [survivor] = workers
    assert "Scoring" not in victim.read_text() and f"Scoring {label}" in survivor.read_text()
    assert shared.failure is None and all(row.bundle.parent == tmp_path / "shared" for row in shared.rows)
    assert [row.replace(bundle=row.bundle.name) for row in shared.rows] == [
        row.replace(bundle=row.bundle.name) for row in local.rows
    ]

    monkeypatch.setattr("sparkport.validate.compare.cluster.write_text", lambda *_: None)
    with pytest.raises(api.SparkportError, match="does not see"):
        api.compare(**grid, out="not-shared", cluster=address)
    monkeypatch.setattr("sparkport.validate.compare.cluster.__version__", "0")
    with pytest.raises(api.SparkportError, match="Install the same"):
        api.compare(**grid, out="shared", cluster=address)


def test_an_address_with_no_scheduler_is_refused(cli, fp32_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkport.validate.compare.cluster._CONNECT_SECONDS", 1)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{held.getsockname()[1]}"
        assert cli("compare", fp32_bundle, "--cluster", address, "--out", tmp_path).refused(address, "dask scheduler")
