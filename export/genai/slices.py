"""The bundle's graphs under genai's port names: as they are for the CPU, or compiled for a chip."""

import shutil
import tempfile
from math import prod
from pathlib import Path

import onnx

from sparkport.export.genai.layout import Layout
from sparkport.export.genai.stage import Stage
from sparkport.runtime.backends.qnn import QnnBackend
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.npu.memory import PROCESS_BYTES, NpuMemory, port_bytes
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


def write_binaries(layout: Layout, folder: Path, chip: Chip, shared: bool) -> str:
    """Gives QNN's version. A binary holds its ports' names, so the bundle's own binaries cannot be used."""
    for part in track(layout.slices, f"Compiling for the {chip.name}"):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            graphs = write_graphs(layout, part, Path(scratch))
            for group in [graphs] if shared else [[graph] for graph in graphs]:
                with QnnBackend(chip, compile_only=True) as compiler:
                    compiler.compile(group, [folder / graph.name for graph in group], chip)
    return str(compiler.device.qnn_version)


def memory_of(layout: Layout, folder: Path, chip: Chip) -> NpuMemory:
    """genai keeps every binary loaded."""
    settings = layout.bundle.settings
    weights = sum(file.stat().st_size for file in folder.glob(BINARIES))
    cache = sum(prod(cache.shape) for cache in layout.caches) * (settings.kv_bits or 16) // 8
    ports = (layout.ports(part, key) for part in layout.slices for key in layout.keys_of(part))
    total = weights + cache + (buffers := sum(port_bytes(settings, graph)[1] for graph in ports))
    return NpuMemory(
        soc=chip.key, weights=weights, cache=cache, buffers=buffers, total=total, fits=total <= PROCESS_BYTES
    )
