"""Check a bundle's context binaries against its graphs, without running them."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from sparkport.runtime.backends.common.identity import release_of
from sparkport.runtime.backends.qnn import QnnBackend, compiler_version
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.bundle.manifest import Binary
from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.npu.chips import Chip, find_chip
from sparkport.runtime.npu.compiler import BINARY_HASH, COMPILER, GRAPH_KEY
from sparkport.runtime.npu.description import Description
from sparkport.runtime.npu.fingerprints import compiler_name, fresh_fingerprint, known_fingerprint
from sparkport.runtime.npu.loaders import Loader, Ports, read_loader, read_ports
from sparkport.runtime.progress import track
from sparkport.runtime.schema import Record

Depth = Literal["compared", "described", "unread"]
"""`compared` byte for byte with what the compiler writes, and so with the weights inside; only `described` by QNN
(chip, graphs and ports); or `unread` by QNN, so that only its graphs' names and what its loaders say were checked."""


class Inspection(Record):
    """`limit` says why it could look no deeper. It also stops at the first depth that shows a problem."""

    file: str
    soc: str
    depth: Depth
    limit: str | None = None
    problems: tuple[str, ...] = ()


def inspect_binaries(bundle: Bundle) -> list[Inspection]:
    """One for each binary, of every chip. A graph that lacks a binary is a problem of its chip's first."""
    binaries, found = bundle.manifest.binaries, list[Inspection]()
    graphs = {graph.path.name: graph for part in bundle.manifest.slices for graph in bundle.graphs(part)}
    reader = _Reader()
    try:
        for binary in track(binaries, "Inspecting binaries") if binaries else ():
            inspection = _inspect(bundle, binary, graphs, reader)
            if not any(other.soc == binary.soc for other in found):
                held = {name for other in binaries if other.soc == binary.soc for name in other.graphs}
                lacking = (f"{name} has no binary for {binary.soc}" for name in graphs if name not in held)
                inspection = inspection.replace(problems=(*inspection.problems, *lacking))
            found.append(inspection)
    finally:
        reader.close()
    return found


class _Reader:
    """One worker for all binaries, and another after each that it may have died of."""

    def __init__(self) -> None:
        self._backend: QnnBackend | None = None

    def describe(self, file: Path) -> Description | Literal["refused"] | None:
        self._backend = self._backend or QnnBackend(compile_only=True)
        try:
            return self._backend.describe(file)
        except BackendError:
            self.close()
            return "refused"

    def close(self) -> None:
        if self._backend:
            self._backend.close()
        self._backend = None


@dataclass(frozen=True)
class _Entry:
    """A graph, and the loader `file` that ships in its place."""

    graph: Graph
    file: str
    loader: Loader


def _inspect(bundle: Bundle, binary: Binary, graphs: dict[str, Graph], reader: _Reader) -> Inspection:
    def result(depth: Depth, *problems: str, limit: str | None = None) -> Inspection:
        return Inspection(file=binary.file, soc=binary.soc, depth=depth, limit=limit, problems=problems)

    try:
        chip = find_chip(binary.soc)
    except SparkportError:
        return result("unread", limit=f"this sparkport does not know the chip {binary.soc}")
    entries = []
    for name, file in binary.graphs.items():
        if name not in graphs:
            return result("unread", f"{binary.file} is listed for {name}, which is no graph of the bundle")
        if (loader := read_loader(bundle.path(file))) is None:
            return result("unread", f"{file} is not a loader of one graph in a context binary")
        entries.append(_Entry(graphs[name], file, loader))
    if problems := [*_loader_problems(bundle, binary, entries), *_vtcm_problems(binary, chip, entries)]:
        return result("unread", *problems)

    if (installed := compiler_version()) is None:
        return result("unread", limit="QNN is not installed")
    other = None if installed == binary.qnn_version else f"QNN {binary.qnn_version} made it, and this is {installed}"
    description = reader.describe(bundle.path(binary.file))
    if description == "refused" and release_of(binary.qnn_version) <= release_of(installed):
        return result("described", f"QNN cannot read {binary.file}: it is no context binary")
    if not isinstance(description, Description):
        return result("unread", limit=other or f"sparkport cannot read what QNN {installed} says of a binary")
    problems = [*_description_problems(binary, chip, entries, description)]
    if problems or other:
        return result("described", *problems, limit=other)

    if bundle.manifest.left_out:
        return result("described", limit="the weights to compile it from were left out of the bundle")
    if _compiles_to(bundle.manifest.files[binary.file].sha256, binary, chip, entries):
        return result("compared")
    if (maker := entries[0].loader.metadata.get(COMPILER, compiler_name())) != compiler_name():
        return result("described", limit=f"it was compiled with {maker}, and this compiler writes other bytes")
    return result("compared", f"{binary.file} is not what its graphs compile to: it holds other weights or other code")


def _loader_problems(bundle: Bundle, binary: Binary, entries: list[_Entry]) -> Iterator[str]:
    record = bundle.manifest.files[binary.file]
    if not entries or not record.bytes:
        yield f"{binary.file} is empty"
        return
    if binary.shared != (len(entries) > 1):
        yield f"the manifest is wrong about whether the graphs of {binary.file} share their weights"
    with bundle.path(binary.file).open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for entry in entries:
            graph, loader = entry.graph, entry.loader
            if PurePosixPath(entry.file).parent / loader.binary != PurePosixPath(binary.file):
                yield f"{entry.file} loads {loader.binary}, not {binary.file}"
            elif loader.ports != read_ports(graph.path):
                yield f"{entry.file} does not have the inputs and outputs of its graph"
            elif data.find(loader.name.encode()) < 0:
                yield f"{binary.file} does not hold the graph that {PurePosixPath(entry.file).name} loads"
            elif loader.metadata.get(GRAPH_KEY, graph.key) != graph.key:
                yield f"{entry.file} is stale: {graph.path.name} or its weights have changed since it was compiled"
            elif loader.metadata.get(BINARY_HASH, record.sha256) != record.sha256:
                yield f"{binary.file} is not the binary that {PurePosixPath(entry.file).name} was made with"


def _vtcm_problems(binary: Binary, chip: Chip, entries: list[_Entry]) -> Iterator[str]:
    for vtcm_mb in {binary.vtcm_mb if e.loader.vtcm_option is None else e.loader.vtcm_option or 4 for e in entries}:
        if vtcm_mb > chip.vtcm_mb:
            yield f"{binary.file} asks for {vtcm_mb} MB of VTCM, and the {chip.name} has {chip.vtcm_mb}"
        elif vtcm_mb != binary.vtcm_mb:
            yield f"{binary.file} asks for {vtcm_mb} MB of VTCM, and the manifest says {binary.vtcm_mb}"


def _description_problems(binary: Binary, chip: Chip, entries: list[_Entry], found: Description) -> Iterator[str]:
    if found.soc_model != chip.soc_model:
        yield f"{binary.file} is for the chip with id {found.soc_model}, and the {chip.name} has {chip.soc_model}"
    if release_of(found.build) != release_of(binary.qnn_version):
        yield f"{binary.file} is of QNN {found.build}, and the manifest says {binary.qnn_version}"
    held = {graph.name: Ports(frozenset(graph.inputs), frozenset(graph.outputs)) for graph in found.graphs}
    if sorted(held) != sorted(entry.loader.name for entry in entries):
        yield f"{binary.file} holds other graphs than its {len(entries)} loaders name"
        return
    for entry in entries:
        if held[entry.loader.name] != entry.loader.used:
            yield f"{binary.file} does not have the inputs and outputs of {entry.graph.path.name}"


def _compiles_to(sha256: str, binary: Binary, chip: Chip, entries: list[_Entry]) -> bool:
    """With the VTCM option that the binary was given. Only a compile of this very run can find it wrong."""
    graphs, option = [entry.graph for entry in entries], entries[0].loader.vtcm_option
    job = graphs, chip, binary.vtcm_mb if option is None else option
    shipped = sha256, tuple(entry.loader.name for entry in entries)
    found = (find(*job) for find in (known_fingerprint, fresh_fingerprint))
    return any(fingerprint and (fingerprint.sha256, fingerprint.names) == shipped for fingerprint in found)
