"""Read text and JSON as people save them."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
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
    """Return a file's text with Unix line ends and no byte-order mark."""
    return "".join(read_pieces(path))


def read_pieces(path: Path, size: int = 1 << 18) -> Iterator[str]:
    """Yield a file's text from `size` bytes at a time, unpacking a `.gz` file on the way."""
    blocks = _blocks(path, size)
    data, position = next(blocks, b""), 0
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    while data:
        following, first, position = next(blocks, b""), not position, position + len(data)
        try:
            text = decoder.decode(data, final=not following)
        except UnicodeDecodeError as error:
            byte = position - len(error.object) + error.start
            raise SparkportError(f"{path} is not {encoding.upper()} text (byte {byte}). Save it as UTF-8.") from None
        if "\0" in text:
            raise SparkportError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
        yield text.lstrip("\ufeff") if first else text
        data = following


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SparkportError(f"{path} is not valid JSON: {error}. Correct it, or fetch it again.") from None


def check_size(path: Path, unpacked: int = 0) -> None:
    try:
        size = max(path.stat().st_size, unpacked)
    except OSError as error:
        raise _unreadable(path, error) from None
    if size > MAX_TEXT_BYTES:
        raise SparkportError(f"{path} is over the limit of 1 GiB for a text file. Pass a part of it.")


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    check_size(path)
    unpacked = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while data := file.read(size):
                if (unpacked := unpacked + len(data)) > MAX_TEXT_BYTES:
                    check_size(path, unpacked)
                yield data
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise SparkportError(f"{path} is not a whole gzip file. Fetch it again, or correct its name.") from None
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> SparkportError:
    return SparkportError(f"Cannot read {path}: {error.strerror}. Check the path.")
