"""Loaders: the small ONNX files through which onnxruntime runs a graph of a context binary."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

IR_VERSION = 10
"""The IR version of loaders. onnxruntime writes its own newest, which every older onnxruntime refuses."""
SIZED = "sparkport.sized"
"""The metadata key of a loader whose `max_size` the compiler was asked for. In any other that is 0."""
_COMPATIBILITY = "ep_compatibility_info.QNNExecutionProvider"
_TARGET = re.compile(r"v2:\d+:([\d.]+):[\d.]+:\d+:(\d+):(\d+)")


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]


class Target(NamedTuple):
    """The options that a binary was compiled with. A `vtcm_option` of 0 stands for none, which means 4 MB."""

    qnn_version: str
    soc_model: int
    vtcm_option: int


@dataclass(frozen=True)
class Ports:
    inputs: frozenset[Tensor]
    outputs: frozenset[Tensor]


@dataclass(frozen=True)
class Loader:
    """A loader for the graph `name` of the file `binary`, which spills up to `working_bytes` out of on-chip memory."""

    name: str
    binary: str
    ports: Ports
    working_bytes: int | None
    metadata: dict[str, str]

    @property
    def target(self) -> Target | None:
        match = _TARGET.match(self.metadata.get(_COMPATIBILITY, ""))
        return Target(match[1], int(match[2]), int(match[3])) if match else None


def read_loader(path: Path) -> Loader | None:
    """Return None unless the file is one node that loads one graph from a binary."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
        [node] = model.graph.node
        fields = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        if (node.op_type, fields["embed_mode"], fields["main_context"]) != ("EPContext", 0, 1):
            return None
        binary, metadata = fields["ep_cache_context"].decode(), {x.key: x.value for x in model.metadata_props}
        working_bytes = fields["max_size"] if SIZED in metadata else None
        return Loader(node.name, binary, _ports(model.graph), working_bytes, metadata)
    except (DecodeError, ValueError, KeyError):
        return None


def read_ports(path: Path) -> Ports:
    return _ports(onnx.load(path, load_external_data=False).graph)


def finish_loader(path: Path, metadata: Mapping[str, str] = {}) -> None:
    """Make the loader one that any onnxruntime with the plugin can read, and add `metadata`."""
    model = onnx.load(path)
    model.ir_version = IR_VERSION
    del model.opset_import[:]
    model.opset_import.extend([onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)])
    entries = {entry.key: entry.value for entry in model.metadata_props} | dict(metadata)
    onnx.helper.set_model_props(model, dict(sorted(entries.items())))
    path.write_bytes(model.SerializeToString())


def _ports(graph: onnx.GraphProto) -> Ports:
    return Ports(frozenset(map(_tensor, graph.input)), frozenset(map(_tensor, graph.output)))


def _tensor(port: onnx.ValueInfoProto) -> Tensor:
    tensor = port.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Tensor(port.name, dtype.name, tuple(dim.dim_value for dim in tensor.shape.dim))
