"""The errors that a user can act on. The command line prints them without a traceback."""


class SparkportError(Exception):
    """Bad input or a missing tool. The message names the cause and the fix."""


class BackendError(SparkportError):
    """A back end could not load or run a graph."""


class CheckFailed(SparkportError):
    """The input was sound, and a limit that was asked for was missed."""
