"""Runs on the device: start the worker, pass the host's calls on, and end the worker when the host has gone.

It is sent as text to whatever Python 3 the device has, so it keeps to old syntax and the standard library.
"""

import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

GREETING = b"sparkport is here\n"
REFUSAL = "sparkport refuses: "
PLACE = "sparkport works in: "

_START = """
import re, sys
if sys.version_info < (3, 11):
    sys.exit(sys.argv[1] + "Python 3.11 or later, as it has " + sys.version.split()[0])
from importlib import metadata
def numbers(version):
    return [int(number) for number in re.findall("[0-9]+", version)]
def lacks(name, least, below="1000"):
    try:
        return not numbers(least) <= numbers(metadata.version(name)) < numbers(below)
    except metadata.PackageNotFoundError:
        return True
missing = [need for need in sys.argv[2:] if lacks(*re.split(">=|,<", need))]
if missing:
    sys.exit(sys.argv[1] + ", ".join(missing))
from sparkport.runtime.backends.worker.service import serve
serve()
"""


def supervise(parent: str, python: str, archive: str, runtime: bytes, needs: "list[str]", silence: int) -> None:
    sys.stdout.buffer.write(b"\n" + GREETING)
    sys.stdout.buffer.flush()
    folder = Path(parent).expanduser().absolute() / ".sparkport"
    sys.stderr.buffer.write((PLACE + os.name + " " + str(folder) + "\n").encode("utf-8", "replace"))
    sys.stderr.buffer.flush()
    try:
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        if not (folder / archive).exists():
            scratch = folder / "tmp" / str(os.getpid())
            scratch.write_bytes(runtime)
            scratch.replace(folder / archive)
    except OSError as error:
        sys.exit(REFUSAL + "room to write in " + str(folder) + " (" + str(error.strerror) + ")")
    own = folder / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if "/" in python or os.sep in python:
        python = str(Path(python).expanduser().absolute())
    python = python or (str(own) if own.exists() else sys.executable)
    # Whatever the worker and its libraries write stays in the folder.
    env = dict(os.environ, PYTHONDONTWRITEBYTECODE="1", PYTHONIOENCODING="utf-8")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder / archive), env.get("PYTHONPATH")]))
    env.update(dict.fromkeys(["SPARKPORT_CACHE", "XDG_CACHE_HOME"], str(folder / "cache")))
    env.update(dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(folder / "tmp")))
    try:
        command = [python, "-c", _START, REFUSAL, *needs]
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, cwd=str(folder), env=env)
    except OSError as error:
        sys.exit(REFUSAL + "the Python " + python + " (" + str(error.strerror) + ")")
    _relay(worker, silence)
    status = worker.poll()
    worker.kill()
    worker.wait()
    os._exit(min(abs(status or 0), 254))  # 255 is ssh's own


def _relay(worker: "subprocess.Popen[bytes]", silence: int) -> None:
    """Relay calls until the worker ends, or the host disconnects or falls silent. A hung worker blocks only `write`."""
    calls = queue.Queue()  # type: queue.Queue[bytes]
    heard, gone = [time.monotonic()], threading.Event()

    def read() -> None:
        try:
            for data in iter(lambda: os.read(0, 1 << 20), b""):
                heard[0] = time.monotonic()
                calls.put(data)
        finally:
            gone.set()

    def write() -> None:
        try:
            while worker.stdin:
                worker.stdin.write(calls.get())
                worker.stdin.flush()
        except OSError:
            return

    for task in (read, write):
        threading.Thread(target=task, daemon=True).start()
    while not gone.wait(0.2) and worker.poll() is None and time.monotonic() - heard[0] < silence:
        pass
