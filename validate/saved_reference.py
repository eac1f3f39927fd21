"""The reference's results in a file, so that a machine with no torch and no checkpoint can check a bundle."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors
import safetensors.numpy

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import replacing
from sparkport.runtime.schema import Record, check_version

VERSION = 1
_KEY = "sparkport_reference"
_AGAIN = "Write it again with --save-reference."


class Header(Record):
    format_version: int = VERSION
    kind: Literal["eval", "verify"]
    source_sha256: str
    layers: tuple[int, int]
    text: str
    passages: tuple[str, ...] = ()
    """The calibration passages that the text was found to hold."""


class SavedReference:
    """A safetensors file whose arrays are read one at a time."""

    def __init__(self, path: Path, bundle: Bundle) -> None:
        self.path = path
        try:
            self._file = safetensors.safe_open(path, "numpy")
            data = json.loads((self._file.metadata() or {})[_KEY])
            version = int(data["format_version"])
        except OSError:
            raise SparkportError(f"Cannot read {path}. Check the path.") from None
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise SparkportError(f"{path} is not a whole sparkport reference file. {_AGAIN}") from None
        check_version(path, version, VERSION)
        self.header = Header.parse(data, str(path), _AGAIN)
        if (self.header.source_sha256, self.header.layers) != (bundle.manifest.source.sha256, bundle.settings.layers):
            raise SparkportError(f"{path} was saved from another model or other layers than this bundle's. {_AGAIN}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.keys())

    def __getitem__(self, name: str) -> Array:
        if name not in self._file.keys():  # noqa: SIM118
            raise SparkportError(f"{self.path} has no array {name}. {_AGAIN}")
        return np.asarray(self._file.get_tensor(name))


def save_reference(path: Path, header: Header, arrays: Tensors) -> None:
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with replacing(path) as scratch:
        try:
            safetensors.numpy.save_file(contiguous, scratch, {_KEY: header.model_dump_json()})
        except safetensors.SafetensorError as error:
            raise SparkportError(f"Cannot write {path}: {error}. Free some space, or choose another place.") from None
