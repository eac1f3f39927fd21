"""`--help` in two plain columns. Typer's table cuts flags short at 80 columns, and shows Python's types."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.core import TyperCommand, TyperGroup

_SECTIONS = {
    "From a checkpoint to an app": ("build", "gate", "package"),
    "Try a bundle or a package": ("generate", "serve", "info"),
    "Build step by step, or one slice of layers": ("export", "capture", "calibrate", "compile", "verify"),
    "Measure accuracy and speed": ("eval", "compare", "estimate", "bench", "report"),
    "Debug": ("doctor", "bisect", "stages", "diff-hashes", "examples", "activations"),
}
_PLACEHOLDERS = {int: "N", float: "X", Path: "PATH"}
_WIDEST_FLAG = 24


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write(self, ctx, formatter, {})


class Program(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        sections = {
            heading: [(name, self.commands[name].help or "") for name in names] for heading, names in _SECTIONS.items()
        }
        _write(self, ctx, formatter, sections)


def _write(command: Any, ctx: Any, formatter: Any, commands: dict[str, list[tuple[str, str]]]) -> None:
    command.format_usage(ctx, formatter)
    command.format_help_text(ctx, formatter)
    hints = get_type_hints(command.callback)
    sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
    for parameter in (parameter for parameter in command.get_params(ctx) if not parameter.hidden):
        if parameter.param_type_name == "argument":
            section, name = "Arguments", parameter.metavar or parameter.name.upper()
        else:
            section, name = parameter.rich_help_panel or "Options", _flag(parameter, hints.get(parameter.name))
        sections.setdefault(section, []).append((name, _description(parameter)))
    for heading, rows in (commands | sections).items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows, _WIDEST_FLAG)


def _flag(option: Any, hint: Any) -> str:
    spellings = ", ".join([*option.opts, *option.secondary_opts])
    return spellings if option.is_flag else f"{spellings} {option.metavar or '|'.join(_values(hint)) or 'TEXT'}"


def _values(hint: Any) -> Iterator[str]:
    if get_origin(hint) is Literal:
        yield from map(str, get_args(hint))
    elif hint in _PLACEHOLDERS:
        yield _PLACEHOLDERS[hint]
    else:
        yield from (value for part in get_args(hint) for value in _values(part))


def _description(parameter: Any) -> str:
    shown = isinstance(parameter.default, str | int | float | Path) and not getattr(parameter, "is_flag", False)
    remarks = {
        "[required]": parameter.required and parameter.param_type_name == "option",
        "[repeatable]": parameter.multiple,
        f"[default: {parameter.default}]": shown and parameter.default != "",
    }
    return " ".join([parameter.help or "", *(remark for remark, holds in remarks.items() if holds)]).strip()
