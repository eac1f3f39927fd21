"""Write a gate's result into the folder, but only if that still holds the files that were checked."""

from collections.abc import Callable, Iterable
from pathlib import Path

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import VALIDATION
from sparkport.runtime.locking import locked
from sparkport.validate.gate.record import Validation
from sparkport.validate.result import write_result


class Recording:
    """A writer of validation.json. Create it before anything in the folder is read, so that it notices any change."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._before = folder, {path: _stamp(path) for path in folder.rglob("*")}

    def write(self, result: Validation, checked: Iterable[str], also: Callable[[], None] = lambda: None) -> Validation:
        """Write the result unless one of the `checked` files has changed.

        `also` writes whatever else shows the result.
        """
        with locked(self._folder, f"Waiting for another process that is changing {self._folder}"):
            for path in (self._folder / name for name in checked):
                if _stamp(path) != self._before.get(path):
                    raise SparkportError(f"{path} changed while the gate ran, so nothing was recorded. Gate it again.")
            write_result(self._folder / VALIDATION, result)
            also()
        return result


def _stamp(path: Path) -> tuple[int, int, int] | None:
    status = path.stat() if path.is_file() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)
