"""Run a command, and take its time and the peak memory of it and its children together."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import psutil

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    peak_gib: float
    output: str

    @property
    def result(self) -> dict[str, Any]:
        return json.loads(self.output)

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU), {self.peak_gib:.2f} GiB"


def python(*arguments: object) -> Measured:
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        started, before, peak = time.perf_counter(), _children_seconds(), 0
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(True)]))
            time.sleep(0.1 if time.perf_counter() - started < 30 else 1)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        return Measured(time.perf_counter() - started, _children_seconds() - before, peak / 2**30, output.read())


def sparkport(*arguments: object) -> Measured:
    return python("-m", "sparkport", *arguments, "--json")


def _children_seconds() -> float:
    times = psutil.Process().cpu_times()
    return times.children_user + times.children_system
