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
from sparkport.runtime.files import PACKAGE, cache_entry, file_sha256, key_of, write_text
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.npu.loaders import read_loader
from sparkport.runtime.schema import Record


class Fingerprint(Record):
    """A binary's hash, and the name in it of each graph that it was compiled from."""

    sha256: str
    names: tuple[str | None, ...]


def compiler_name() -> str:
    packages = (f"{name} {version(name)}" for name in ("onnxruntime", "onnxruntime-qnn"))
    return ", ".join([*packages, sysconfig.get_platform()])


def compile_into(folder: Path, graphs: Sequence[Graph], chip: Chip, vtcm_mb: int) -> Fingerprint:
    """Write one binary for `graphs`, and a loader under the name of each."""
    loaders = [folder / graph.path.name for graph in graphs]
    # A process for each, since the compiler keeps its memory and the state of a shared context.
    with QnnBackend(chip, compile_only=True) as backend:
        backend.compile([graph.path for graph in graphs], loaders, chip, {"vtcm_mb": str(vtcm_mb)})
    [binary] = folder.glob("*.bin")
    names = tuple(loader.name if loader else None for loader in map(read_loader, loaders))
    fingerprint = Fingerprint(sha256=file_sha256(binary), names=names)
    with suppress(OSError):
        write_text(_entry(graphs, chip, vtcm_mb), fingerprint.model_dump_json())
    return fingerprint


def known_fingerprint(graphs: Sequence[Graph], chip: Chip, vtcm_mb: int) -> Fingerprint | None:
    try:
        return Fingerprint.model_validate_json(_entry(graphs, chip, vtcm_mb).read_bytes())
    except (OSError, ValidationError):
        return None


def fresh_fingerprint(graphs: Sequence[Graph], chip: Chip, vtcm_mb: int) -> Fingerprint:
    with tempfile.TemporaryDirectory(prefix="sparkport-") as folder:
        return compile_into(Path(folder), graphs, chip, vtcm_mb)


def _entry(graphs: Sequence[Graph], chip: Chip, vtcm_mb: int) -> Path:
    sources = [(graph.path.name, graph.key) for graph in graphs]
    options = file_sha256(PACKAGE / "runtime/backends/htp.py")
    return cache_entry("fingerprints", key_of(sources, chip.soc_model, vtcm_mb, compiler_name(), options))
