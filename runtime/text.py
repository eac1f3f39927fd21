"""Read text and JSON as people save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from sparkport.runtime.errors import SparkportError

MAX_TEXT_BYTES = 1 << 30

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text with Unix line ends and no byte-order mark."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise SparkportError(f"{path} is over the limit of 1 GiB for a text file. Pass a part of it.")
        data = path.read_bytes()
    except OSError as error:
        raise SparkportError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise SparkportError(f"{path} is not {encoding.upper()} text (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise SparkportError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SparkportError(f"{path} is not valid JSON: {error}. Correct it, or fetch it again.") from None
