"""The `sparkport` program. Commands pass each flag on by name, so that mypy checks it against the API."""

from collections.abc import Callable
from typing import Annotated, TypeVar

from typer import Exit, Option, Typer

from sparkport import __version__
from sparkport.commands.help import Command, Program

Function = TypeVar("Function", bound=Callable[..., None])

app = Typer(
    cls=Program, rich_markup_mode=None, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"sparkport {__version__}")
        raise Exit


@app.callback()
def sparkport(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Take a small language model to Qualcomm's Hexagon NPU, and prove that it is still the same model.

    \b
    The usual path:
      sparkport build --model MODEL --soc CHIP --out BUNDLE
      sparkport gate BUNDLE
      sparkport package BUNDLE --out PACKAGE

    `sparkport COMMAND --help` lists a command's flags.
    """


def command(name: str) -> Callable[[Function], Function]:
    return app.command(name, cls=Command)
