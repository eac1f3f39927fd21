"""A worker process, called over its standard streams, and ended if it falls silent."""

import contextlib
import math
import os
import re
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import psutil

from sparkport.runtime.backends.common.limits import LONGER, time_limit
from sparkport.runtime.backends.common.logs import diagnose
from sparkport.runtime.backends.worker import wire
from sparkport.runtime.errors import BackendError, SparkportError

_EXIT_SECONDS = 5


class Connection:
    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None, name: str = "QNN") -> None:
        self.name, self.limit = name, time_limit()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=env
        )
        assert process.stdin is not None and process.stdout is not None
        self._requests, self._replies, self._sending = process.stdin, process.stdout, threading.Lock()
        self._watchdog = _Watchdog(process)
        self.close = weakref.finalize(self, _end, process, self._watchdog, [process.stdout, self._log])

    def call(self, doing: str, method: str, *arguments: Any) -> Any:
        """Call a method of the worker. On failure, `doing` completes the sentence "QNN could not ..."."""
        if not self.close.alive:
            raise BackendError("The back end has been closed. Open it again.")
        logged = os.fstat(self._log.fileno()).st_size if method != "open" else 0
        with self._exchange(doing, logged):
            with self._sending:
                wire.send(self._requests, [method, *arguments])
            while "working" in (reply := wire.receive(self._replies)):
                self._watchdog.allow(self.limit)
        if "refused" in reply:
            raise (BackendError if reply["by_device"] else SparkportError)(reply["refused"])
        if "failed" in reply:
            cause = reply["failed"]
            if "fallback to CPU EP has been explicitly disabled" in cause:
                cause = "the NPU does not take the whole graph, and nothing may fall back to the CPU."
            raise BackendError(f"{self.name} could not {doing}: {cause.strip()}{diagnose(self.log(logged), cause)}")
        return reply["result"]

    def log(self, start: int = 0) -> str:
        self._log.seek(start)
        return re.sub(r"\x1b\[[0-9;]*m", "", self._log.read().decode(errors="replace"))

    @contextlib.contextmanager
    def _exchange(self, doing: str, logged: int = 0) -> Iterator[None]:
        self._watchdog.allow(self.limit)
        try:
            yield
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            log = self.log(logged)
            self.close()
            if self._watchdog.fired:
                silence = f"it gave no answer for {self.limit} s, and was stopped. {LONGER}"
                raise BackendError(f"{self.name} could not {doing}: {silence}") from None
            raise self._ended(doing, self._process.returncode, log) from None
        except BaseException:  # half a message may be under way
            _kill(self._process)
            self.close()
            raise
        finally:
            self._watchdog.allow(math.inf)

    def _ended(self, doing: str, status: int, log: str) -> BackendError:
        return BackendError(f"{self.name} could not {doing}: its process ended with status {status}.{diagnose(log)}")


class _Watchdog:
    """A timer that kills the process to end a blocked read or write, since pipes have no time-outs on Windows."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._deadline, self.fired, self.done = math.inf, False, threading.Event()
        threading.Thread(target=self._watch, args=[process], daemon=True).start()

    def allow(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        while not self.fired and not self.done.wait(0.5):
            if time.monotonic() > self._deadline:
                self.fired = True
                _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and its children, since a launcher on Windows or a proxy of ssh's would keep the pipes open."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            with contextlib.suppress(psutil.Error):
                child.kill()
    process.kill()


def _end(process: subprocess.Popen[bytes], watchdog: _Watchdog, streams: list[IO[bytes]]) -> None:
    assert process.stdin is not None
    watchdog.done.set()
    with contextlib.suppress(OSError):
        process.stdin.close()
    try:
        process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        _kill(process)
        process.wait()
    for stream in streams:
        stream.close()
