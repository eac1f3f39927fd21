"""A graph's files, as a back end is given them."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Precompiled:
    """A context binary that holds the graph, and the ONNX file that loads the graph from it."""

    soc: str
    qnn_version: str
    shared: bool
    loader: Path
    binary: Path
    vtcm_mb: int = 4


@dataclass(frozen=True)
class Graph:
    """An ONNX file and the external data beside it. `key`, where known, is a hash of both."""

    path: Path
    data: tuple[Path, ...] = ()
    key: str | None = None
    binaries: tuple[Precompiled, ...] = ()
