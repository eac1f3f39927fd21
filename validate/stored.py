"""Write a result as JSON, and read it back."""

from pathlib import Path
from typing import TypeVar

from pydantic_core import to_json

from runtime.errors import SparkportError
from runtime.files import write_text
from runtime.text import read_json
from validate.result import Result

R = TypeVar("R", bound=Result)


def write_result(path: Path, result: Result) -> None:
    write_text(path, to_json(result, indent=1, inf_nan_mode="null").decode() + "\n")


def read_result(kind: type[R], path: Path, fix: str) -> R:
    data = read_json(path)
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > kind.model_fields["format_version"].default:
        raise SparkportError(f"{path} has format {version}, newer than this sparkport reads. Upgrade sparkport.")
    return kind.parse(data, str(path), fix)
