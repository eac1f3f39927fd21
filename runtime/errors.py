"""The errors that a user can act on. The command line prints them without a traceback."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class SparkportError(Exception):
    """Bad input or a missing tool. The message names the cause and the fix."""


class BackendError(SparkportError):
    """A back end could not load or run a graph."""


class CheckFailed(SparkportError):
    """The input was sound, and a limit that was asked for was missed."""


class DamagedBundle(SparkportError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"The bundle is damaged: {fault}. Copy or build the bundle again.")


@contextmanager
def explained() -> Iterator[None]:
    """What the system can do to any command, as errors that name a fix."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = "The disk is full. Free some space and run the same command again; finished slices are kept."
        else:
            message = f"{error.filename or 'A file'} cannot be used: {error.strerror or error}. "
            message += "Check the path and its rights."
        raise SparkportError(message) from error
    except MemoryError:
        raise SparkportError(
            "Out of memory. Use a shorter --context or fewer layers, or close other programs."
        ) from None
    except ModuleNotFoundError as error:
        message = f"This command needs the package {error.name}, which is not installed. See docs/devices.md, Install."
        raise SparkportError(message) from None
