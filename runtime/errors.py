"""The errors that a user can act on. The command line prints them without a traceback."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class SparkportError(Exception):
    """An error for bad input or a missing tool. The message names the cause and the fix."""


class BackendError(SparkportError):
    """A back end could not load or run a graph."""


class CheckFailed(SparkportError):
    """The input was sound, and a limit that was asked for was missed."""


class DamagedBundle(SparkportError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"The bundle is damaged: {fault}. Copy or build the bundle again.")


@contextmanager
def explained() -> Iterator[None]:
    """Turn the operating system's errors and missing packages into errors that name a fix."""
    try:
        yield
    except OSError as error:
        raise SparkportError(_explain(error)) from error
    except MemoryError:
        raise SparkportError(
            "Out of memory. Use a shorter --context or fewer layers, or close other programs."
        ) from None
    except ModuleNotFoundError as error:
        message = f"This command needs the package {error.name}, which is not installed. See docs/devices.md, Install."
        raise SparkportError(message) from None


def _explain(error: OSError) -> str:
    file, cause = error.filename or "A file", error.strerror or error
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        where = f" at {error.filename}" if error.filename else ": the output's, the cache's, or the temporary folder's"
        return f"The disk is full{where}. Free some space and run the same command again; finished slices are kept."
    if error.errno == errno.EROFS:
        return f"{file} is on a read-only file system. Choose another place, or work on a copy."
    if error.filename or error.errno in (errno.EACCES, errno.EPERM):
        return f"{file} cannot be used: {cause}. Check the path and its rights."
    # numpy reports a short write, and tempfile a lack of usable folders, without the system's reason.
    return (
        f"A file could not be written or read ({cause}). Check whether a disk is full: the output's, or the "
        "temporary folder's, which TMPDIR names."
    )
