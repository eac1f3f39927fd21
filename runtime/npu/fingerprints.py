"""Compiling is repeatable, so the hash of what the compiler wrote here once stands for compiling again."""

import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pydantic import ValidationError

from sparkport.runtime.backends.qnn import QnnBackend
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.errors import BackendError
from sparkport.runtime.files import PACKAGE, cache_entry, file_sha256, key_of, write_text
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.npu.loaders import SIZED, finish_loader, read_loader
from sparkport.runtime.schema import Record

# What a loader says of its origin, so that a stale or foreign binary shows even where QNN is not installed.
COMPILER, GRAPH_KEY, BINARY_HASH = "sparkport.compiler", "sparkport.graph", "sparkport.binary_sha256"


class Fingerprint(Record):
    """A binary's hash, and the name in it of each graph that it was compiled from."""

    sha256: str
    names: tuple[str | None, ...]


def compiler_name() -> str:
    packages = (f"{name} {version(name)}" for name in ("onnxruntime", "onnxruntime-qnn"))
    return ", ".join([*packages, sysconfig.get_platform()])


def compile_into(folder: Path, graphs: Sequence[Graph], chip: Chip, vtcm_mb: int) -> Fingerprint:
    """Write one binary for `graphs`, and under the name of each a loader that says where both came from."""
    paths = [folder / graph.path.name for graph in graphs]
    # A process for each, since the compiler keeps its memory and the state of a shared context.
    with QnnBackend(chip, compile_only=True) as backend:
        options = {"vtcm_mb": str(vtcm_mb), "enable_htp_spill_fill_buffer": "1"}  # the loaders get its size
        backend.compile([graph.path for graph in graphs], paths, chip, options)
    loaders = [loader for loader in map(read_loader, paths) if loader]
    if len(loaders) < len(graphs):
        raise BackendError(
            f"QNN cut {paths[0].name}, or another graph of its slice, into parts that one loader cannot run."
        )
    fingerprint = Fingerprint(sha256=file_sha256(folder / loaders[0].binary), names=tuple(x.name for x in loaders))
    stamp = {COMPILER: compiler_name(), BINARY_HASH: fingerprint.sha256, SIZED: "1"}
    for path, graph in zip(paths, graphs, strict=True):
        finish_loader(path, stamp | {GRAPH_KEY: str(graph.key)})
    with suppress(OSError):
        write_text(_entry(graphs, chip, vtcm_mb), fingerprint.model_dump_json())
    return fingerprint


def known_fingerprint(graphs: Sequence[Graph], chip: Chip, vtcm_mb: int) -> Fingerprint | None:
    try:
        return Fingerprint.model_validate_json(_entry(graphs, chip, vtcm_mb).read_bytes())
    except (OSError, ValidationError):
        return None


def compiles_to(graphs: Sequence[Graph], chip: Chip, vtcm_mb: int, sha256: str, names: Sequence[str]) -> bool:
    """Return whether the graphs compile to a binary of this hash. A cached answer is trusted only if it is yes."""
    shipped = Fingerprint(sha256=sha256, names=tuple(names))
    if known_fingerprint(graphs, chip, vtcm_mb) == shipped:
        return True
    with tempfile.TemporaryDirectory(prefix="sparkport-") as folder:
        return compile_into(Path(folder), graphs, chip, vtcm_mb) == shipped


def _entry(graphs: Sequence[Graph], chip: Chip, vtcm_mb: int) -> Path:
    sources = [(graph.path.name, graph.key) for graph in graphs]
    options = file_sha256(PACKAGE / "runtime/backends/htp.py")
    return cache_entry("fingerprints", key_of(sources, chip.soc_model, vtcm_mb, compiler_name(), options))
