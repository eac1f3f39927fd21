"""What every measurement says of itself: of which model, and where it was taken."""

import math
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ConfigDict

from sparkport.runtime.backends.base import Device, Where
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Provenance
from sparkport.runtime.files import write_text
from sparkport.runtime.schema import Record, check_version
from sparkport.runtime.text import read_json

Figure = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class Measured(Record):
    """A record in which a figure that is not finite is written to JSON as null, and read back as NaN."""

    model_config = ConfigDict(allow_inf_nan=True)


class Result(Measured):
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
        return Result.made_from(bundle.manifest.source, bundle.settings.recipe, device)

    @staticmethod
    def made_from(source: Provenance, recipe: str, device: Device) -> dict[str, Any]:
        return {
            "model": source.name,
            "recipe": recipe,
            "random_weights": source.random,
            "quantised_source": source.quantised,
            **device.model_dump(include={"backend", "where", "soc", "qnn_version"}),
        }

    def label(self) -> str:
        remarks = [self.where != self.backend and self.where, self.soc, self.random_weights and "random weights"]
        aside = ", ".join(remark for remark in remarks if remark)
        return f"{self.model} {self.recipe} on {self.backend}" + f" ({aside})" * bool(aside)

    def place(self) -> str:
        """Say where it ran, in words that fit into a sentence."""
        if self.where == "emulated":
            return f"the NPU emulator for the {self.soc}, not a device"
        return f"hardware, {self.soc or 'an NPU'} through {self.backend}" if self.where == "hardware" else "the CPU"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


R = TypeVar("R", bound=Result)


def write_result(path: Path, result: Result) -> None:
    write_text(path, result.model_dump_json(indent=1) + "\n")


def read_result(kind: type[R], path: Path, fix: str) -> R:
    data, own = read_json(path), kind.model_fields.keys() - Result.model_fields.keys() - {"bundle_sha256"}
    if isinstance(data, dict) and own & data.keys():  # another kind of result counts its formats apart
        check_version(path, data.get("format_version"), kind.model_fields["format_version"].default)
    return kind.parse(data, str(path), fix)
