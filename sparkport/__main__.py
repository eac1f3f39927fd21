"""The `sparkport` command: exit status 0 when done, 1 when a check failed, 2 for bad input or a missing tool."""

import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from sparkport.commands import app
from sparkport.commands.process import tune_process
from sparkport.runtime.errors import CheckFailed, SparkportError, explained
from sparkport.runtime.terminal import printable


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows would otherwise take a legacy code page
            stream.reconfigure(encoding="utf-8", errors="replace")
    tune_process()
    try:
        with explained():
            app(arguments, prog_name="sparkport")
    except SparkportError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CheckFailed) else 2)
    sys.exit(0)


if __name__ == "__main__":
    main()
