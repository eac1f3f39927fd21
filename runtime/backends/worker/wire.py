"""Messages between a back end and its worker: JSON, followed by the bytes of the arrays in it. Nothing is pickled."""

import json
import struct
from pathlib import Path
from typing import IO, Any

import numpy as np

from sparkport.runtime.bundle.encoding import Array

_HEADER = struct.Struct("<4sI")
_MAGIC = b"SPK1"


def send(stream: IO[bytes], message: Any) -> None:
    arrays: list[Array] = []

    def describe(value: Any) -> Any:
        if isinstance(value, Path):
            return value.as_posix()  # Windows reads these too, and the two ends may differ
        arrays.append(np.ascontiguousarray(value))
        return {"__array__": [value.dtype.str, value.shape]}

    text = json.dumps(message, default=describe).encode()
    stream.write(_HEADER.pack(_MAGIC, len(text)) + text)
    for array in arrays:
        stream.write(array.reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Read the next message. Raise EOFError if the other side has gone or sends something else."""
    magic, size = _HEADER.unpack(_read(stream, _HEADER.size))
    if magic != _MAGIC:
        raise EOFError

    def restore(fields: dict[str, Any]) -> Any:
        if "__array__" not in fields:
            return fields
        dtype, shape = np.dtype(fields["__array__"][0]), fields["__array__"][1]
        return np.frombuffer(_read(stream, int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)

    return json.loads(_read(stream, size), object_hook=restore)


def _read(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data
