"""Start a worker on a device. The remote command is fixed text: every name and path travels as data."""

import hashlib
import io
import os
import re
import shlex
import shutil
import sys
import threading
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from sparkport.runtime.backends.common.limits import time_limit
from sparkport.runtime.backends.ssh import supervisor
from sparkport.runtime.backends.worker import wire
from sparkport.runtime.backends.worker.connection import Connection
from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.files import INIT, PACKAGE

NEEDS = (
    "jinja2>=3.1.6",
    "numpy>=2",
    "onnxruntime>=1.31",
    "onnxruntime-qnn>=2.7",
    "pydantic>=2.12",
    "rich>=14.1",
    "safetensors>=0.8",
    "tokenizers>=0.23.3,<1",
)
_ADDRESS = re.compile(
    r"(?:(?P<user>\w[\w.@\\-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ip6>[0-9a-fA-F:.]+(?:%\w+)?)\])(?::(?P<port>[0-9]{1,5}))?/?"
)
_SSH_FAILED = 255
_SSH_FAILURES = {
    "IDENTIFICATION HAS CHANGED": "its host key has changed. Find out why before you update known_hosts.",
    "Host key verification failed": "its host key is not known. Connect once with ssh, and check the key.",
    "Permission denied": "it refused the login. Check the user name, and add your key with ssh-add or ssh-copy-id.",
    "Could not resolve": "there is no host of that name. Check the address.",
    "Connection refused|No route to host|Network is unreachable|connect to host.*timed out|during banner exchange": (
        "it does not answer. Check that it is on, and runs an ssh server on that port."
    ),
}


class _NoPython(BackendError):
    pass


def connect(address: str) -> "SshConnection":
    try:
        return SshConnection(address, "python3")
    except _NoPython:
        return SshConnection(address, "python")  # its name on Windows


class SshConnection(Connection):
    def __init__(self, address: str, python: str) -> None:
        # These quotes mean the same to sh, cmd and PowerShell.
        program = _program(time_limit())
        command = [*_ssh(address), f'{python} -c "import sys;exec(sys.stdin.buffer.read({len(program)}))"']
        self._greeted = False
        super().__init__(command, name=f"ssh://{address}")
        with self._exchange("start"):
            self._requests.write(program)
            self._requests.flush()
            # A login script may print first.
            if supervisor.GREETING not in iter(self._replies.readline, b""):
                raise EOFError
        self._greeted = True
        beat = [self._requests, self._sending, self._watchdog.done, self.limit / 4]
        threading.Thread(target=_beat, args=beat, daemon=True).start()

    def _ended(self, doing: str, status: int, log: str) -> BackendError:
        if lacking := re.search(f"{supervisor.REFUSAL}(.*)", log):
            return BackendError(f"{self.name} needs {lacking[1].strip()}. {remedy(lacking[1], log)}")
        last = "".join(f"\n  {line[:300]}" for line in log.strip().splitlines()[-2:])
        if not self._greeted and status != _SSH_FAILED:
            return _NoPython(f"{self.name} has no python3 or python. Install Python 3.11 or later there.{last}")
        if not self._greeted:
            known = (text for sign, text in _SSH_FAILURES.items() if re.search(sign, log))
            return BackendError(f"Cannot connect to {self.name}: {next(known, 'check that plain ssh can.')}{last}")
        if status == _SSH_FAILED or status < 0:
            return BackendError(f"{self.name} could not {doing}: the connection dropped. Check the device's network.")
        return super()._ended(doing, status, log)


def _ssh(address: str) -> list[str]:
    parts = _ADDRESS.fullmatch(address)
    if parts is None or not 0 < int(parts["port"] or 22) < 1 << 16:
        raise SparkportError(f"{'ssh://' + address!r} is not an address. Write it as ssh://[user@]host[:port].")
    try:
        program, *options = split_command(os.environ.get("SPARKPORT_SSH") or "ssh", os.name)
    except ValueError:
        raise SparkportError("SPARKPORT_SSH is not a command. Set it like `ssh -F my_config`.") from None
    if not (found := shutil.which(program)):
        raise BackendError(f"There is no {program} on this machine. Install the OpenSSH client.")
    settings = ["ConnectTimeout=20", "ServerAliveInterval=15", "ServerAliveCountMax=4", "RemoteCommand=none"]
    if not (sys.stdin and sys.stdin.isatty()):
        settings.append("BatchMode=yes")  # nobody could answer a question
    options += [f"-o{setting}" for setting in settings]
    options += [word for flag, key in (("-l", "user"), ("-p", "port")) if parts[key] for word in (flag, parts[key])]
    return [found, *options, "-T", "--", parts["host"] or parts["ip6"]]


def split_command(command: str, system: str) -> list[str]:
    """Split a command into words. Where `system`, an `os.name`, is Windows', a backslash is part of a path."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", "" if system == "nt" else "\\"
    return list(words)


def _program(limit: int) -> bytes:
    """Return the supervisor's source, followed by a call of it that carries this package."""
    runtime = io.BytesIO()
    with zipfile.ZipFile(runtime, "w") as archive:
        for file in [INIT, *sorted((PACKAGE / "runtime").rglob("*.py"))]:
            entry = zipfile.ZipInfo(
                "sparkport/" + (file.name if file == INIT else file.relative_to(PACKAGE).as_posix())
            )
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
    name = f"runtime-{hashlib.sha256(runtime.getvalue()).hexdigest()[:16]}.zip"
    parent, python = os.environ.get("SPARKPORT_SSH_DIR") or "~", os.environ.get("SPARKPORT_SSH_PYTHON", "")
    arguments = (parent, python, name, runtime.getvalue(), list(NEEDS), limit)
    return Path(supervisor.__file__).read_bytes() + f"\nsupervise{arguments!a}\n".encode()


def remedy(lacking: str, log: str) -> str:
    """Return the commands that install what the device lacks, for its own shell.

    Windows' work in cmd and PowerShell.
    """
    place = re.search(f"{supervisor.PLACE}(\\w+) ([^\\r\\n]*)", log)
    if lacking.startswith("room") or not place:
        return "Free some space there, or name another folder in SPARKPORT_SSH_DIR."
    if place[1] == "nt":
        steps = [f'pushd "{place[2]}"', "python -m venv venv", r".\venv\Scripts\pip"]
    else:
        steps = [f"cd {shlex.quote(place[2])}", "python3 -m venv venv", "venv/bin/pip"]
    return (
        "With Python 3.11 or later, run there:\n  "
        + "\n  ".join(steps)
        + " install "
        + " ".join(f'"{need}"' for need in NEEDS)
        + "\nOr name a Python that has these in SPARKPORT_SSH_PYTHON."
    )


def _beat(requests: IO[bytes], sending: threading.Lock, done: threading.Event, seconds: float) -> None:
    """Send the supervisor a heartbeat, since sshd can take hours to notice a dead network."""
    with suppress(OSError, ValueError):
        while not done.wait(seconds):
            with sending:
                wire.send(requests, [])
