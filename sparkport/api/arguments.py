"""The argument types of the API, and the check of every call's arguments."""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, ParamSpec, TypeVar, overload

from pydantic import ConfigDict, Field, ValidationError, validate_call, with_config
from typing_extensions import TypedDict

from sparkport.models.checkpoint import Source
from sparkport.runtime.errors import SparkportError, explained

P = ParamSpec("P")
R = TypeVar("R")

File = str | Path
Files = File | Sequence[File] | None
Names = str | Sequence[str] | None
Count = Annotated[int, Field(ge=1)]


@with_config(ConfigDict(extra="forbid"))
class SourceFlags(TypedDict, total=False):
    """The keywords that name a source model."""

    model: File | None
    config: File | None
    weights: File | None
    revision: str | None
    adapter: File | None
    trust_remote_code: bool


def public(function: Callable[P, R]) -> Callable[P, R]:
    checked = validate_call(function)

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            with explained():
                return checked(*arguments, **keywords)
        except ValidationError as error:
            if error.title != function.__name__:  # it is not about the arguments
                raise
            fault = error.errors()[0]
            raise SparkportError(f"{error.title}, argument {fault['loc'][0]}: {fault['msg']}. Correct it.") from None

    return call


def source_of(flags: SourceFlags) -> Source:
    return Source.model_validate({name: str(v) if isinstance(v, Path) else v for name, v in flags.items()})


@overload
def path(argument: File) -> Path: ...
@overload
def path(argument: None) -> None: ...
def path(argument: File | None) -> Path | None:
    """Return a path with `~` expanded, since a shell leaves it alone after `=`, in quotes, and on Windows."""
    return None if argument is None else Path(argument).expanduser()


def paths(argument: Files) -> list[Path]:
    return [path(file) for file in ([argument] if isinstance(argument, File) else argument or ())]


def names(argument: Names) -> list[str]:
    return [argument] if isinstance(argument, str) else list(argument or ())
