"""Finished work, kept under a key of all that went into it, so that rows share it and a second run resumes."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import onnx
from pydantic import ValidationError

from sparkport import __version__
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.files import key_of, write_text
from sparkport.runtime.schema import Record

R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Kept:
    folder: Path

    def get(self, kind: type[R], key: object) -> R | None:
        try:
            return kind.model_validate_json(self._file(kind, key).read_bytes())
        except (OSError, ValidationError):  # what is missing or damaged is done again
            return None

    def put(self, record: R, key: object) -> R:
        write_text(self._file(type(record), key), record.model_dump_json())
        return record

    def _file(self, kind: type[Record], key: object) -> Path:
        return self.folder / f"{kind.__name__.lower()}-{key_of(__version__, key)}.json"


def stamp(paths: Iterable[Path], ignored: Path) -> str:
    """Return a key that changes when one of the files does, or a file in one of the folders outside `ignored`."""
    stamps = []
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if file.is_file() and not hidden and (file == path or not file.is_relative_to(ignored)):
                stamps.append((str(file), file.stat().st_size, file.stat().st_mtime_ns))
    return key_of(stamps)


def weights_key(bundle: Bundle) -> str:
    """Return a key of the bundle's graphs and weights, which compiling for a chip does not change."""
    return key_of([bundle.manifest.files[name].sha256 for part in bundle.manifest.slices for name in part.files])


def structure_key(bundle: Bundle) -> str:
    """Return a key that is equal for bundles whose graphs differ only in their numbers, and so cost the same."""
    keys = []
    for graph in (graph for part in bundle.manifest.slices for graph in part.graphs.values()):
        body = onnx.load(bundle.path(graph.file), load_external_data=False).graph
        constants = [(tensor.name, tensor.data_type, list(tensor.dims)) for tensor in body.initializer]
        keys.append(key_of([item.SerializeToString() for item in (*body.input, *body.node)], constants))
    return key_of(keys)
