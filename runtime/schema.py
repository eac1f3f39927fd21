"""The base of every record that is stored as JSON."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from sparkport.runtime.errors import SparkportError


def check_version(what: object, found: Any, known: int) -> None:
    if isinstance(found, int) and found > known:
        raise SparkportError(
            f"{what} has format {found}, newer than the {known} that this sparkport reads. Upgrade sparkport."
        )


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, data: Any, what: str, fix: str) -> Self:
        """Validate `data`, turning the first fault into one sentence about `what`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"]))
            message = fault["msg"].removeprefix("Value error, ")
            raise SparkportError(f"{what}: {field + ': ' if field else ''}{message}. {fix}") from None

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
