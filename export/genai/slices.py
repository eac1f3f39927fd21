"""The bundle's graphs under genai's port names: as they are for the CPU, or compiled for a chip."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import onnx

from sparkport.export.genai.caches import cut_shared_entries
from sparkport.export.genai.layout import PackageLayout
from sparkport.export.genai.stage import PipelineStage
from sparkport.export.writer import DataFile
from sparkport.runtime.backends.qnn import compiler_version
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.files import file_sha256, key_of
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.npu.fingerprints import compile_into
from sparkport.runtime.npu.loaders import read_loader
from sparkport.runtime.npu.memory import Held, NpuMemory, add_up
from sparkport.runtime.progress import track

BINARIES = "*_qnn.bin"


def slice_stage(layout: PackageLayout, part: Slice, key: GraphKey) -> PipelineStage:
    graph, names, steps = part.graphs[key.name], layout.names(part, key), [key]
    if part.head and key == layout.decode:
        steps = [step for step in layout.keys if step.role != "draft"]
    return PipelineStage(
        f"{part.name}_{key.role if part.head else layout.label(key)}",
        [names[name] for name in graph.inputs],
        [names[name] for name in graph.outputs],
        steps,
        on_npu=True,
        last_chunk_only=part.head,
        forward={} if part.head else {"hidden": "x"},
    )


def body_stages(layout: PackageLayout, data: DataFile) -> Iterator[PipelineStage]:
    for part, key in product(layout.slices[:-1], layout.keys):
        yield from cut_shared_entries(layout, part, key, data)
        yield slice_stage(layout, part, key)


def slice_graphs(layouts: Sequence[PackageLayout], part: Slice) -> dict[str, tuple[PackageLayout, GraphKey]]:
    """Return, by the name of its file, each graph of a slice that one of the configs runs."""
    return {slice_stage(at, part, key).file: (at, key) for at in layouts for key in at.keys_of(part)}


def write_graphs(layouts: Sequence[PackageLayout], part: Slice, folder: Path) -> list[Path]:
    """Write a slice's ONNX files, and beside them the weights that they share."""
    bundle, graphs = layouts[0].bundle, slice_graphs(layouts, part)
    shutil.copyfile(bundle.path(part.weights), folder / part.weights)
    for file, (layout, key) in graphs.items():
        model = onnx.load(bundle.path(part.graphs[key.name].file), load_external_data=False)
        names = layout.names(part, key)
        for port in (*model.graph.input, *model.graph.output, *model.graph.value_info):
            port.name = names.get(port.name, port.name)
        for edges in (edges for node in model.graph.node for edges in (node.input, node.output)):
            edges[:] = [names.get(name, name) for name in edges]
        (folder / file).write_bytes(model.SerializeToString(deterministic=True))
    return [folder / file for file in graphs]


def renamed_graph(bundle: Bundle, part: Slice, path: Path) -> Graph:
    """Return a graph that `write_graphs` wrote, with the key by which its compiled form is known."""
    key = key_of(file_sha256(path), bundle.manifest.files[part.weights].sha256)
    return Graph(path, (path.with_name(part.weights),), key)


def write_binaries(layouts: Sequence[PackageLayout], folder: Path, chip: Chip, shared: bool) -> str:
    """Compile, and return QNN's version. A binary holds its ports' names, so the bundle's own cannot be used."""
    bundle = layouts[0].bundle
    for part in track(layouts[0].slices, f"Compiling for the {chip.name}"):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            graphs = write_graphs(layouts, part, Path(scratch))
            for group in [graphs] if shared else [[graph] for graph in graphs]:
                compile_into(folder, [renamed_graph(bundle, part, path) for path in group], chip, chip.vtcm_mb)
    return str(compiler_version())


def memory_of(layout: PackageLayout, folder: Path, chip: Chip) -> NpuMemory:
    """Estimate the memory of one config, with all of its binaries loaded."""
    held: dict[str, Held] = {}
    for part in layout.slices:
        for key in layout.keys_of(part):
            loader = read_loader(path := folder / slice_stage(layout, part, key).file)
            assert loader is not None
            binary = held.setdefault(loader.binary, Held((folder / loader.binary).stat().st_size, [], []))
            binary.graphs.append(layout.ports(part, key))
            binary.loaders.append(path)
    return add_up(chip, layout.spec, layout.bundle.settings, held.values())
