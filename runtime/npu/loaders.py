"""Loaders: the small ONNX files through which onnxruntime runs a graph of a context binary."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from sparkport.runtime.npu.description import Tensor

IR_VERSION = 10
"""onnxruntime writes its own newest, which every older onnxruntime refuses."""
_COMPATIBILITY = "ep_compatibility_info.QNNExecutionProvider"


@dataclass(frozen=True)
class Ports:
    inputs: frozenset[Tensor]
    outputs: frozenset[Tensor]


@dataclass(frozen=True)
class Loader:
    """It runs the graph `name` of the file `binary`. `used` are the ports that it hands over."""

    name: str
    binary: str
    ports: Ports
    used: Ports
    metadata: dict[str, str]

    @property
    def vtcm_option(self) -> int | None:
        """The `vtcm_mb` that the compiler was given; 0 for none, which means 4."""
        fields = self.metadata.get(_COMPATIBILITY, "").split(":")
        return int(fields[6]) if fields[0] == "v2" and len(fields) > 6 and fields[6].isdecimal() else None


def read_loader(path: Path) -> Loader | None:
    """None if it is not one node that loads one graph from a file."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
        [node] = model.graph.node
        fields = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        if (node.op_type, fields["embed_mode"], fields["main_context"]) != ("EPContext", 0, 1):
            return None
        ports, metadata = _ports(model.graph), {entry.key: entry.value for entry in model.metadata_props}
        used = Ports(
            frozenset(port for port in ports.inputs if port.name in node.input),
            frozenset(port for port in ports.outputs if port.name in node.output),
        )
        return Loader(node.name, fields["ep_cache_context"].decode(), ports, used, metadata)
    except (DecodeError, ValueError, KeyError):
        return None


def read_ports(path: Path) -> Ports:
    return _ports(onnx.load(path, load_external_data=False).graph)


def finish_loader(path: Path, metadata: Mapping[str, str] = {}) -> None:
    """Make it one that any onnxruntime with the plugin can read, and add `metadata`."""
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
