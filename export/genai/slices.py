"""The bundle's graphs under genai's port names: as they are for the CPU, or compiled for a chip."""

import shutil
import tempfile
from pathlib import Path

import onnx

from sparkport.export.genai.layout import Layout
from sparkport.export.genai.stage import Stage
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


def slice_stage(layout: Layout, part: Slice, key: GraphKey) -> Stage:
    graph, names = part.graphs[key.name], layout.names(part, key)
    return Stage(
        f"{part.name}_{key.role}",
        [names[name] for name in graph.inputs],
        [names[name] for name in graph.outputs],
        [key] if part.layer_range else layout.keys,
        on_npu=True,
        last_chunk_only=not part.layer_range,
        forward={} if part.head else {"hidden": "x"},
    )


def write_graphs(layout: Layout, part: Slice, folder: Path) -> list[Path]:
    """The ONNX files, and beside them the weights that they share."""
    shutil.copyfile(layout.bundle.path(part.weights), folder / part.weights)
    paths = []
    for key in layout.keys_of(part):
        model = onnx.load(layout.bundle.path(part.graphs[key.name].file), load_external_data=False)
        names = layout.names(part, key)
        for port in (*model.graph.input, *model.graph.output, *model.graph.value_info):
            port.name = names.get(port.name, port.name)
        for edges in (edges for node in model.graph.node for edges in (node.input, node.output)):
            edges[:] = [names.get(name, name) for name in edges]
        paths.append(folder / slice_stage(layout, part, key).file)
        paths[-1].write_bytes(model.SerializeToString(deterministic=True))
    return paths


def renamed_graph(bundle: Bundle, part: Slice, path: Path) -> Graph:
    """Return a graph that `write_graphs` wrote, with the key by which its compiled form is known."""
    key = key_of(file_sha256(path), bundle.manifest.files[part.weights].sha256)
    return Graph(path, (path.with_name(part.weights),), key)


def write_binaries(layout: Layout, folder: Path, chip: Chip, shared: bool) -> str:
    """Gives QNN's version. A binary holds its ports' names, so the bundle's own binaries cannot be used."""
    for part in track(layout.slices, f"Compiling for the {chip.name}"):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            graphs = write_graphs(layout, part, Path(scratch))
            for group in [graphs] if shared else [[graph] for graph in graphs]:
                compile_into(folder, [renamed_graph(layout.bundle, part, path) for path in group], chip, chip.vtcm_mb)
    return str(compiler_version())


def memory_of(layout: Layout, folder: Path, chip: Chip) -> NpuMemory:
    """genai keeps every binary loaded."""
    held: dict[str, Held] = {}
    for part in layout.slices:
        for key in layout.keys_of(part):
            loader = read_loader(path := folder / slice_stage(layout, part, key).file)
            assert loader is not None
            binary = held.setdefault(loader.binary, Held((folder / loader.binary).stat().st_size, [], []))
            binary.graphs.append(layout.ports(part, key))
            binary.loaders.append(path)
    return add_up(chip, layout.spec, layout.bundle.settings, held.values())
