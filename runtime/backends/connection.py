"""A worker process, called over its standard streams."""

import contextlib
import os
import re
import subprocess
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from typing import IO, Any

from runtime.backends import wire
from runtime.errors import BackendError, SparkportError

_EXIT_SECONDS = 5


class Connection:
    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=env
        )
        self.close = weakref.finalize(self, _end, self._process, self._log)

    def call(self, doing: str, method: str, *arguments: Any) -> Any:
        """`doing` completes "QNN could not ..."."""
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        if not self.close.alive:
            raise BackendError("The back end has been closed. Open it again.")
        logged = os.fstat(self._log.fileno()).st_size
        try:
            wire.send(process.stdin, [method, *arguments])
            reply = wire.receive(process.stdout)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            message = f"QNN could not {doing}: its process ended with status {process.returncode}."
            message += self._causes(logged)
            self.close()
            raise BackendError(message) from None
        except KeyboardInterrupt:
            process.kill()
            self.close()
            raise
        if "refused" in reply:
            raise SparkportError(reply["refused"])
        if "failed" in reply:
            cause = reply["failed"]
            if "fallback to CPU EP has been explicitly disabled" in cause:
                cause = "the NPU does not take the whole graph, and nothing may fall back to the CPU."
            raise BackendError(f"QNN could not {doing}: {cause.strip()}{self._causes(logged)}")
        return reply["result"]

    def log(self, start: int = 0) -> str:
        self._log.seek(start)
        return re.sub(r"\x1b\[[0-9;]*m", "", self._log.read().decode(errors="replace"))

    def _causes(self, start: int) -> str:
        lines = [re.sub(r"^\d{4}-.*?\] ", "", line).strip() for line in self.log(start).splitlines()]
        telling = [line for line in lines if re.search(r"error|fail|support|invalid", line, re.IGNORECASE)]
        return "".join(f"\n  {line[:300]}" for line in list(dict.fromkeys(telling))[:5])


def _end(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    assert process.stdin is not None and process.stdout is not None
    with contextlib.suppress(OSError):
        process.stdin.close()
    try:
        process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    process.stdout.close()
    log.close()
