"""What every measurement says of itself: of which model, and where it was taken."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict

from sparkport.runtime.backends.base import Device, Where
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.files import write_text
from sparkport.runtime.schema import Record, check_version
from sparkport.runtime.text import read_json


class Result(Record):
    """A figure that is not finite is written to JSON as null."""

    model_config = ConfigDict(allow_inf_nan=True)

    format_version: int = 1
    model: str
    recipe: str
    random_weights: bool
    quantised_source: str | None = None
    backend: str
    where: Where
    soc: str | None = None
    qnn_version: str | None = None

    @staticmethod
    def origin(bundle: Bundle, device: Device) -> dict[str, Any]:
        source = bundle.manifest.source
        return {
            "model": source.name,
            "recipe": bundle.settings.recipe,
            "random_weights": source.random,
            "quantised_source": source.quantised,
            **device.model_dump(include={"backend", "where", "soc", "qnn_version"}),
        }

    def label(self) -> str:
        place = self.where if self.soc is None else f"{self.where}, {self.soc}"
        return f"{self.model} {self.recipe} on {self.backend} ({place}{', random weights' * self.random_weights})"


R = TypeVar("R", bound=Result)


def write_result(path: Path, result: Result) -> None:
    write_text(path, result.model_dump_json(indent=1) + "\n")


def read_result(kind: type[R], path: Path, fix: str) -> R:
    if isinstance(data := read_json(path), dict):
        check_version(path, data.get("format_version"), kind.model_fields["format_version"].default)
    return kind.parse(data, str(path), fix)
