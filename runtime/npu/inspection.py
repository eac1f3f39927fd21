"""Check context binaries without running them: by what their loaders say, and by compiling their graphs again."""

import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Literal

from sparkport.runtime.backends.common.identity import release_of
from sparkport.runtime.backends.qnn import compiler_version
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.bundle.manifest import Binary, FileRecord
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import Chip, find_chip
from sparkport.runtime.npu.fingerprints import BINARY_HASH, COMPILER, GRAPH_KEY, compiler_name, compiles_to
from sparkport.runtime.npu.loaders import Loader, read_loader, read_ports
from sparkport.runtime.progress import track
from sparkport.runtime.schema import Record

Depth = Literal["compared", "described", "unread"]
"""A binary is `compared` byte for byte with what the compiler writes, weights included; or `described` by loaders that
hold its hash; or `unread`, where its loaders have no hash, so that only the names of its graphs tie them to it."""


class Inspection(Record):
    """The result of inspecting one binary. `limit` says why it went no deeper; it also stops at the first problem."""

    file: str
    soc: str
    depth: Depth
    limit: str | None = None
    problems: tuple[str, ...] = ()


def inspect_binaries(bundle: Bundle) -> list[Inspection]:
    """Inspect each binary, of every chip. A graph that lacks a binary is a problem of its chip's first."""
    manifest, found = bundle.manifest, list[Inspection]()
    graphs = {graph.path.name: graph for part in manifest.slices for graph in bundle.graphs(part)}
    for binary in track(manifest.binaries, "Inspecting binaries") if manifest.binaries else ():
        inspection = inspect_binary(bundle.folder, binary, manifest.files, None if manifest.left_out else graphs)
        if not any(other.soc == binary.soc for other in found):
            held = {name for other in manifest.binaries if other.soc == binary.soc for name in other.graphs}
            lacking = (f"{name} has no binary for {binary.soc}" for name in graphs if name not in held)
            inspection = inspection.replace(problems=(*inspection.problems, *lacking))
        found.append(inspection)
    return found


def inspect_binary(
    folder: Path, binary: Binary, files: Mapping[str, FileRecord], graphs: Mapping[str, Graph] | None
) -> Inspection:
    """Inspect one binary.

    `files` are known to be intact, and `graphs` are its sources by name, if they are available.
    """

    def result(depth: Depth, *problems: str, limit: str | None = None) -> Inspection:
        return Inspection(file=binary.file, soc=binary.soc, depth=depth, limit=limit, problems=problems)

    try:
        chip = find_chip(binary.soc)
    except SparkportError:
        return result("unread", limit=f"this sparkport does not know the chip {binary.soc}")
    if not binary.graphs or binary.file not in files or not files[binary.file].bytes:
        return result("unread", f"{binary.file} is empty or missing")
    loaders, sha256 = dict[str, Loader](), files[binary.file].sha256
    for name, file in binary.graphs.items():
        if graphs is not None and name not in graphs:
            return result("unread", f"{binary.file} is listed for {name}, which is no graph of the bundle")
        if (loader := read_loader(folder / file)) is None:
            return result("unread", f"{file} is not a loader of one graph in a context binary")
        loaders[name] = loader
    depth: Depth = "described" if all(BINARY_HASH in loader.metadata for loader in loaders.values()) else "unread"
    problems = [*_pairing_problems(folder, binary, sha256, loaders, graphs or {})]
    problems += dict.fromkeys(x for loader in loaders.values() for x in _target_problems(binary, chip, loader))
    if problems:
        return result(depth, *problems)

    if (installed := compiler_version()) != binary.qnn_version:
        other = f"QNN {binary.qnn_version} made it, and this is {installed}"
        return result(depth, limit=other if installed else "QNN is not installed")
    if graphs is None:
        return result(depth, limit="the graphs to compile it from are not available")
    first = next(iter(loaders.values()))
    vtcm_mb, names = first.target.vtcm_option if first.target else binary.vtcm_mb, [x.name for x in loaders.values()]
    if compiles_to([graphs[name] for name in loaders], chip, vtcm_mb, sha256, names):
        return result("compared")
    if (maker := first.metadata.get(COMPILER, compiler_name())) != compiler_name():
        return result(depth, limit=f"it was compiled with {maker}, and this compiler writes other bytes")
    return result("compared", f"{binary.file} is not what its graphs compile to: it holds other weights or other code")


def _pairing_problems(
    folder: Path, binary: Binary, sha256: str, loaders: Mapping[str, Loader], graphs: Mapping[str, Graph]
) -> Iterator[str]:
    """Find the loaders that do not belong to this binary, or to their graphs."""
    if binary.shared != (len(loaders) > 1):
        yield f"the manifest is wrong about whether the graphs of {binary.file} share their weights"
    with (folder / binary.file).open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for name, loader in loaders.items():
            file, graph = PurePosixPath(binary.graphs[name]), graphs.get(name)
            if file.parent / loader.binary != PurePosixPath(binary.file):
                yield f"{file} loads {loader.binary}, not {binary.file}"
            elif graph and loader.ports != read_ports(graph.path):
                yield f"{file} does not have the inputs and outputs of its graph"
            elif data.find(loader.name.encode()) < 0:
                yield f"{binary.file} does not hold the graph that {file.name} loads"
            elif graph and loader.metadata.get(GRAPH_KEY, graph.key) != graph.key:
                yield f"{file} is stale: {name} or its weights have changed since it was compiled"
            elif loader.metadata.get(BINARY_HASH, sha256) != sha256:
                yield f"{binary.file} is not the binary that {file.name} was made with"


def _target_problems(binary: Binary, chip: Chip, loader: Loader) -> Iterator[str]:
    vtcm_mb = loader.target.vtcm_option or 4 if loader.target else binary.vtcm_mb
    if vtcm_mb > chip.vtcm_mb:
        yield f"{binary.file} asks for {vtcm_mb} MB of VTCM, and the {chip.name} has {chip.vtcm_mb}"
    elif vtcm_mb != binary.vtcm_mb:
        yield f"{binary.file} asks for {vtcm_mb} MB of VTCM, and the manifest says {binary.vtcm_mb}"
    if (target := loader.target) and target.soc_model != chip.soc_model:
        yield f"{binary.file} is for the chip with id {target.soc_model}, and the {chip.name} has {chip.soc_model}"
    if target and release_of(target.qnn_version) != release_of(binary.qnn_version):
        yield f"{binary.file} is of QNN {target.qnn_version}, and the manifest says {binary.qnn_version}"
