"""The `sparkport` command: exit status 0 when done, 1 when a check failed, 2 for bad input or a missing tool."""

import errno
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from sparkport.process import tune_process
from sparkport.shadowing import check_packages


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows would otherwise take a legacy code page
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        check_packages()
    except ImportError as error:
        _fail(str(error))
    tune_process()
    from runtime.errors import CheckFailed, SparkportError
    from sparkport.commands import app

    try:
        app(arguments, prog_name="sparkport")
    except SparkportError as error:
        _fail(str(error), 1 if isinstance(error, CheckFailed) else 2)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            _fail("The disk is full. Free some space and run the same command again; finished slices are kept.")
        _fail(f"{error.filename or 'A file'} cannot be used: {error.strerror or error}. Check the path and its rights.")
    except MemoryError:
        _fail("Out of memory. Use a shorter --context or fewer layers, or close other programs.")
    except ModuleNotFoundError as error:
        _fail(f"This command needs the package {error.name}, which is not installed. See docs/devices.md, Install.")
    sys.exit(0)


def _fail(message: str, status: int = 2) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
