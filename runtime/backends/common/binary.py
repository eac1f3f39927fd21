"""A graph as a bare context binary, for devices that have no compiler."""

import math
import mmap
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from sparkport.runtime.backends.common.content import graph_key
from sparkport.runtime.backends.common.identity import release_of
from sparkport.runtime.backends.qnn import QnnBackend, compiler_version
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.errors import BackendError
from sparkport.runtime.files import cache_entry, key_of, replacing
from sparkport.runtime.npu.chips import Chip


@dataclass(frozen=True)
class Slot:
    """An input or output: its `name` in the graph, and its `alias` in the binary, which is safe as a file name."""

    name: str
    alias: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class ContextBinary:
    """A graph inside a context binary: `label` is number `index` of the `count` graphs in `file`."""

    label: str
    file: Path
    loader: Path
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    index: int
    count: int


def context_binary(graph: Graph, chip: Chip, runtime: str, loads_shared: bool = False) -> ContextBinary:
    """Return the bundle's own binary if QNN release `runtime` can load it, or else compile one and cache it."""
    version = compiler_version()
    for binary in graph.binaries:
        # Where a binary of several graphs may not load, it is the last resort.
        usable = loads_shared or not binary.shared or version is None or graph.path == binary.loader
        suits = binary.soc == chip.key and binary.vtcm_mb <= chip.vtcm_mb
        if suits and release_of(binary.qnn_version) <= release_of(runtime) and usable:
            return _describe(graph, binary.loader, binary.binary, {})
    if version is None:
        raise BackendError(
            f"{graph.path.name} has no context binary for the {chip.name} that QNN {runtime} can load, and this "
            f"machine has no QNN compiler. Run `sparkport compile BUNDLE --soc {chip.key}` on Linux or Windows, "
            "or run this command there."
        )
    model = onnx.load(graph.path, load_external_data=False)
    aliases = {
        port.name: f"t{index}_{re.sub('[^a-z0-9]', '_', port.name.lower())}"
        for index, port in enumerate([*model.graph.input, *model.graph.output])
        if not re.fullmatch("[a-z][a-z0-9_]*", port.name)
    }
    kept = cache_entry("binaries", key_of("bare", graph_key(graph), chip.soc_model, chip.vtcm_mb, version))
    if not kept.exists():
        try:
            with replacing(kept) as scratch:
                scratch.mkdir()
                _compile(graph, model, aliases, chip, scratch / "graph.onnx")
        except OSError:
            if not kept.exists():  # else another process finished first
                raise
    return _describe(graph, kept / "graph.onnx", next(kept.glob("*.bin")), aliases)


def _compile(graph: Graph, model: onnx.ModelProto, aliases: dict[str, str], chip: Chip, loader: Path) -> None:
    with tempfile.TemporaryDirectory(dir=loader.parent) as folder, QnnBackend(chip, compile_only=True) as compiler:
        source = graph.path
        if aliases:
            for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
                value.name = aliases.get(value.name, value.name)
            for names in (names for node in model.graph.node for names in (node.input, node.output)):
                names[:] = [aliases.get(name, name) for name in names]
            source = Path(folder, graph.path.name)
            source.write_bytes(model.SerializeToString())
            for data in graph.data:
                shutil.copyfile(data, source.with_name(data.name))
        compiler.compile([source], [loader], chip)


def _describe(graph: Graph, loader: Path, file: Path, aliases: dict[str, str]) -> ContextBinary:
    body, names = onnx.load(loader).graph, {alias: name for name, alias in aliases.items()}
    if len(body.node) != 1:
        raise BackendError(f"QNN cut {graph.path.name} into {len(body.node)} parts. Run it on qnn or ssh:// instead.")

    def slot(port: onnx.ValueInfoProto) -> Slot:
        tensor = port.type.tensor_type
        dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), (d.dim_value for d in tensor.shape.dim)
        return Slot(names.get(port.name, port.name), port.name, dtype, tuple(shape))

    inputs = tuple(slot(port) for port in body.input if port.name in body.node[0].input)
    # The binary's header names its graphs from the last to the first.
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        loaders = sorted(loader.parent.glob("*.onnx"), key=lambda other: -data.find(_graph_name(other)))
    outputs = tuple(map(slot, body.output))
    return ContextBinary(graph.path.name, file, loader, inputs, outputs, loaders.index(loader), len(loaders))


def _graph_name(loader: Path) -> bytes:
    return bytes(onnx.helper.get_node_attr_value(onnx.load(loader).graph.node[0], "partition_name"))
