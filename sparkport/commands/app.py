"""The `sparkport` program, and how a function becomes one of its commands."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Exit, Option, Typer

from sparkport import __version__, api
from sparkport.commands.help import Command, Program
from sparkport.commands.options import SHARED, SOURCE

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
    """Take a small language model to Qualcomm's Hexagon NPU, and prove that it is still the same model."""


def command(name: str, panel: str, shared: str = "") -> Callable[[Any], Any]:
    """`shared` names the flags of `options.SHARED` that arrive in the function's `**flags`."""

    def register(function: Any) -> Any:
        flags = [p for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
        for flag in shared.replace("source", " ".join(SOURCE)).split():
            kind, option, default = SHARED[flag]
            function.__annotations__[flag] = Annotated[kind, option]
            flags.append(inspect.Parameter(flag, inspect.Parameter.KEYWORD_ONLY, default=default))
        function.__signature__ = inspect.Signature(flags)
        return app.command(name, cls=Command, rich_help_panel=panel)(function)

    return register


def call(function: str, given: dict[str, Any], *left_out: str) -> Any:
    """Call the API with a command's `locals()`."""
    keywords = {name: value for name, value in given.items() if name not in ("json", "flags", *left_out)}
    return getattr(api, function)(**keywords, **given.get("flags", {}))
