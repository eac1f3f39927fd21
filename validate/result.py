"""What every measurement says of itself: of which model, and where it was taken."""

from typing import Any

from pydantic import ConfigDict

from runtime.backends.base import Device, Where
from runtime.bundle import Bundle
from runtime.schema import Record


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
