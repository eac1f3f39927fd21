"""Write a slice's files: one data file, filled a tensor at a time, and the graphs that share it."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors.numpy

from sparkport.export.builder import serialised
from sparkport.export.description import Description
from sparkport.export.graph import slice_graph
from sparkport.export.ops import Form
from sparkport.export.plan import Planned
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import FileRecord, GraphEntry, GraphKey, Settings, Slice
from sparkport.runtime.bundle.signature import Geometry, Signature
from sparkport.runtime.bundle.spec import Spec

_ALIGNMENT = 64


class DataFile:
    """A file of weights.

    Another thread hashes it meanwhile, since that costs as much as reading and converting them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, ir.TensorProtocol] = {}
        self._digest, self._size = sha256(), 0
        self._hashing: Thread | None = None
        path.write_bytes(b"")

    def add(self, name: str, array: Array) -> None:
        """Append `array`, which must not change afterwards."""
        tensor = ir.Tensor(np.ascontiguousarray(array))
        padding = bytes(-self._size % _ALIGNMENT)
        data = tensor.tobytes() if tensor.dtype.bitwidth < 8 else tensor.numpy().data
        self._wait()
        self._digest.update(padding)
        self._hashing = Thread(target=self._digest.update, args=[data])
        self._hashing.start()
        with self.path.open("ab") as file:
            file.writelines([padding, data])
        offset = self._size + len(padding)
        self._size = offset + tensor.nbytes
        self.tensors[name] = ir.ExternalTensor(
            self.path.name,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=tensor.shape,
            name=name,
            base_dir=self.path.parent,
        )

    def record(self) -> FileRecord:
        self._wait()
        return FileRecord(sha256=self._digest.hexdigest(), bytes=self._size)

    def _wait(self) -> None:
        if self._hashing:
            self._hashing.join()


def save_graph(graph: ir.Graph, path: Path) -> None:
    path.write_bytes(serialised(graph))


class SliceWriter:
    def __init__(self, folder: Path, spec: Spec, settings: Settings, planned: Planned) -> None:
        self.folder, self.planned, self.settings = folder, planned, settings
        self.geometry = Geometry(spec, settings.context, settings.cache_layout)
        self.data = DataFile(folder / f"{planned.name}.data")
        self.tables: Tensors = {}
        self._bases: dict[str, dict[Any, str]] = {}

    def add_bases(self, bases: Mapping[str, Basis]) -> None:
        for stage, basis in bases.items():
            if parts := {field: self._table(array) for field, array in asdict(basis).items() if array is not None}:
                self._bases[stage] = parts

    def finish(self, build: Callable[[Signature], ir.Graph], **fields: Any) -> Slice:
        planned = self.planned
        graphs: dict[str, GraphEntry] = {}
        for name, key in reversed(self.settings.graphs.items()):
            if not planned.layers and key.role in graphs:  # a head is the same at every context
                graphs[name] = graphs[key.role]
                continue
            signature, file = self._signature(key), planned.graph_file(name)
            save_graph(build(signature), self.folder / file)
            graphs[name] = GraphEntry.of(file, signature)
        tables = f"{planned.name}.safetensors" if self.tables else None
        if tables:
            arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in self.tables.items()}
            (self.folder / tables).write_bytes(safetensors.numpy.save(arrays))
        return Slice(
            name=planned.name,
            layers=(planned.layers.start, planned.layers.stop),
            head=planned.head,
            graphs={name: graphs[name] for name in self.settings.graphs},
            weights=self.data.path.name,
            tables=tables,
            bases=self._bases,
            **fields,
        )

    def stages(self) -> Description:
        """Return the stages of the longest context's decode graph, which has all that any other has."""
        return slice_graph(self._signature(self.settings.graphs["decode"]), Form.of(self.settings)).stages

    def _signature(self, key: GraphKey) -> Signature:
        return self.settings.signature(self.geometry.spec, self.planned.layers, self.planned.head, key)

    def _table(self, array: Array) -> str:
        """Store an array and return its name, which is its hash since most stages share their arrays."""
        array = np.ascontiguousarray(array, np.float32)
        name = "basis." + sha256(repr(array.shape).encode() + array.tobytes()).hexdigest()[:12]
        self.tables[name] = array
        return name
