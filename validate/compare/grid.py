"""Expand `--vary FLAG=A,B` into the keywords of each build."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import PureWindowsPath
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import key_of

MOST_ROWS = 256
_LEFT_OUT = "default"
_LONGEST_NAME = 80

Types = Mapping[str, TypeAdapter[Any]]


@dataclass(frozen=True)
class Cell:
    """One build of the grid: its folder's `name`, the flags that are `varied` as typed, and the same as `keywords`."""

    name: str
    varied: dict[str, str]
    keywords: dict[str, Any]

    @property
    def label(self) -> str:
        return " ".join(f"{flag}={text}" for flag, text in self.varied.items())


def flag_of(keyword: str) -> str:
    return keyword.strip("_").replace("_", "-")


def expand(vary: Sequence[str], types: Types, fixed: Mapping[str, Any]) -> list[Cell]:
    """Return every combination, with the last flag changing fastest. `types` has each keyword that can vary."""
    axes: dict[str, list[tuple[str, Any]]] = {}
    for axis in vary:
        keyword, texts = _split(axis, types)
        if keyword in axes or keyword in fixed:
            raise SparkportError(f"--{flag_of(keyword)} is set twice. Give all its values in one --vary.")
        axes[keyword] = [(text, _value(keyword, text, types[keyword])) for text in texts]
    if (rows := prod(map(len, axes.values()))) > MOST_ROWS:
        raise SparkportError(f"The grid has {rows:,} rows, and the most is {MOST_ROWS}. Vary fewer values.")
    chosen = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())] if axes else []
    varied = [{flag_of(keyword): text for keyword, (text, _) in choice.items()} for choice in chosen]
    keywords = [{keyword: value for keyword, (_, value) in choice.items() if value is not None} for choice in chosen]
    return [Cell(*fields) for fields in zip(_folder_names(varied), varied, keywords, strict=True)]


def checked(keyword: str, value: Any, kind: TypeAdapter[Any]) -> Any:
    try:
        return kind.validate_python(value)
    except ValidationError as error:
        raise SparkportError(f"--{flag_of(keyword)} {value}: {error.errors()[0]['msg']}. Correct it.") from None


def is_list(kind: TypeAdapter[Any]) -> bool:
    with suppress(ValidationError):
        return isinstance(kind.validate_python(["a"]), list)
    return False


def _split(axis: str, types: Types) -> tuple[str, list[str]]:
    flag, _, listed = axis.partition("=")
    keywords = {flag_of(keyword): keyword for keyword in types}
    if not listed.strip(", "):
        raise SparkportError(f"--vary {axis!r} has no values. Write it as in --vary recipe=w8a16,w4a16.")
    if (name := flag_of(flag.strip().lstrip("-").lower())) not in keywords:
        hint = "Vary calibration-text; all rows are scored on one text." if name == "text" else ""
        raise SparkportError(f"--vary cannot vary {flag!r}. {hint or 'Choose from: ' + ', '.join(keywords) + '.'}")
    return keywords[name], list(dict.fromkeys(text.strip() for text in listed.split(",") if text.strip()))


def _value(keyword: str, text: str, kind: TypeAdapter[Any]) -> Any:
    if text == _LEFT_OUT or (text == "none" and is_list(kind)):
        return None
    with suppress(ValueError, RecursionError):  # a choice among numbers takes no string
        return kind.validate_python(json.loads(text))
    return checked(keyword, text.split("+") if is_list(kind) else text, kind)


def _folder_names(cells: Sequence[Mapping[str, str]]) -> list[str]:
    """Return readable folder names that are distinct even on a disk that ignores case."""
    names = ["_".join(f"{flag}-{PureWindowsPath(text).name}" for flag, text in cell.items()) for cell in cells]
    names = [re.sub(r"[^\w.-]+", "-", name)[:_LONGEST_NAME].rstrip(".").lower() for name in names]
    count = Counter(names)
    return [name if count[name] == 1 else f"{name}_{key_of(cell)[:8]}" for name, cell in zip(names, cells, strict=True)]
