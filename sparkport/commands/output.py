"""Results on standard output: lines for a person, or one JSON object."""

import os
import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING

from typer import Exit

from sparkport.runtime.progress import note
from sparkport.runtime.terminal import printable

if TYPE_CHECKING:
    from pydantic import BaseModel


def show(result: "BaseModel", lines: Iterable[str], json: bool) -> None:
    print(result.model_dump_json(indent=2) if json else printable("\n".join(lines)))


def fail_with(failure: str | None) -> None:
    if failure:
        note(f"Failed: {failure}.")
        raise Exit(1)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def quote(path: object) -> str:
    """Quote a path for a command that the user may paste into a shell."""
    return f'"{path}"' if os.name == "nt" else shlex.quote(str(path))


def kv_line(kv_bytes: dict[str, int]) -> str:
    saving = f"; sliding windows saved {size(kv_bytes['saved'])} of {size(kv_bytes['uniform'])}"
    return f"KV cache at 16 bits: {size(kv_bytes['hybrid'])}{saving * bool(kv_bytes['saved'])}"
