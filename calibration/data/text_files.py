"""Read texts and data sets a little at a time, whatever their size."""

import json
import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from sparkport.calibration.data.records import COLUMNS, check_form, text_of
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import note
from sparkport.runtime.text import check_size, read_pieces

PIECE = 1 << 14
MAX_RECORD = 1 << 26

_PROSE = (".txt", ".md")
_NAMES_SHOWN = 8
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")

Records = Iterator[tuple[str, Any]]
"""A data set's records, each with its place in the file, such as `line 3`."""


class Piece(NamedTuple):
    """Up to `PIECE` characters of a text, or a chat's whole record. The pieces of one text share their `where`."""

    file: int
    where: str
    size: int
    content: Any


def pieces_of(file: Path, index: int) -> Iterator[Piece]:
    if _kind(file) not in _DATA_SETS:
        for text in dropwhile(str.isspace, filter(None, read_pieces(file, PIECE))):
            yield Piece(index, "", len(text), text)
        return
    for place, record in _DATA_SETS[_kind(file)](file):
        check_form(record, where := f"{file}, {place},")
        if (whole := text_of(record)) is None:
            yield Piece(index, where, len(repr(record)), record)
            continue
        if not whole.isascii() and _HALF_A_CHARACTER.search(whole):
            raise SparkportError(f"{where} has half of a character, as an escape such as \\ud83d. Remove it.")
        for start in range(0, len(whole) + 1, PIECE):
            text = whole[start : start + PIECE] + "\n" * (start + PIECE > len(whole))
            yield Piece(index, where, len(text), text)


def files_in(folder: Path, *, quiet: bool = False) -> list[Path]:
    """Return the texts and data sets at any depth, and say what was taken and what was skipped."""
    found = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    files = {name: found[name] for name in sorted(found) if not name.startswith(".") and "/." not in name}
    skipped = {name: why for name, file in files.items() if (why := _why_not(file))}
    if any(_kind(file) in _DATA_SETS for name, file in files.items() if name not in skipped):
        skipped |= {name: "the data set's card" for name, file in files.items() if file.name.lower() == "readme.md"}
    taken = [name for name in files if name not in skipped]
    left = f" Skipped {_some([f'{name} ({why})' for name, why in skipped.items()])}." if skipped else ""
    if not taken:
        kinds = ", ".join((*_PROSE, *_DATA_SETS))
        raise SparkportError(f"{folder} holds no text ({kinds}).{left} Pass a text file, or a folder of them.")
    if not quiet:
        note(f"Reading {_some(taken)} in {folder}.{left}")
    return [files[name] for name in taken]


def _why_not(file: Path) -> str | None:
    if _kind(file) not in (*_PROSE, *_DATA_SETS):
        return "another type of file"
    if _kind(file) == ".json":  # most such files are settings
        check_size(file)
        try:
            if not next(pieces_of(file, 0), None):
                return "it is empty"
        except SparkportError:
            return "no JSON of texts or chats; pass it alone to see why"
    return None


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)


def _kind(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _json_lines(file: Path) -> Records:
    number, held = 0, ""
    for text in chain(read_pieces(file), "\n"):
        first, *others = text.split("\n")
        held += first
        _check_record(file, len(held))
        *lines, held = held, *others
        for line in lines:
            number += 1
            try:
                if line := line.lstrip("\ufeff").strip():  # files that were joined keep their marks
                    yield from _on_a_line(json.loads(line), f"line {number}")
            except (ValueError, RecursionError) as error:
                why = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise SparkportError(
                    f"{file}, line {number}, is not valid JSON: {why}. Make each line one JSON object, "
                    "or name the file .json if its records span lines."
                ) from None


def _on_a_line(value: Any, place: str) -> Records:
    """Return one line's records. A list is a chat's messages, unless it is a whole data set under the wrong suffix."""
    if isinstance(value, list) and value and isinstance(value[0], dict) and not {"role", "from"} & value[0].keys():
        return ((f"{place}, item {number}", record) for number, record in enumerate(value, 1))
    return iter([(place, value)])


def _json(file: Path) -> Records:
    """Read a list of records, or one record after another."""
    texts = dropwhile(str.isspace, filter(None, read_pieces(file)))
    if not (first := next(texts, "").lstrip()):
        return
    found, number, held = ijson.sendable_list(), 0, 0
    parser = ijson.items_coro(found, "item" if first[0] == "[" else "", multiple_values=True, use_float=True)
    for text in chain([first], texts, [""]):
        try:
            parser.send(text.encode()) if text else parser.close()
        except (ijson.JSONError, UnicodeError) as error:
            why = str(error).partition("\n")[0].rstrip(".")
            raise SparkportError(
                f"{file} is not valid JSON after {number + len(found)} records: {why}. Correct it."
            ) from None
        _check_record(file, held := 0 if found else held + len(text))
        for record in found:
            yield f"item {(number := number + 1)}", record
        found.clear()


def _parquet(file: Path) -> Records:
    if not find_spec("pyarrow"):
        raise SparkportError(f"{file} is a Parquet file. Run `pip install 'sparkport[parquet]'` to read it.")
    import pyarrow.parquet

    check_size(file)
    try:
        with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            columns = [name for name in table.schema_arrow.names if name in COLUMNS] or None
            batches = table.iter_batches(64, columns=columns, use_threads=False)
            for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if any(value is not None for value in record.values()):
                    yield f"row {number}", _without_padding(record)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise SparkportError(f"{file} cannot be read as Parquet: {str(error).rstrip('.')}. Fetch it again.") from None


def _without_padding(value: Any) -> Any:
    """Drop the nulls that Parquet adds, since it gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None or key == "content"}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value


def _check_record(file: Path, size: int) -> None:
    if size > MAX_RECORD:
        raise SparkportError(f"{file} has a record over the limit of 64 MiB. Split it, or pass it as plain text.")


_DATA_SETS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".parquet": _parquet,
}
