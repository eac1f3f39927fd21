"""What a context binary says of itself, read by QNN's system library. It reads the binaries of any chip."""

import ctypes as c
import mmap
import sys
from pathlib import Path
from typing import Any

import onnxruntime_qnn

from sparkport.runtime.npu.description import DescribedGraph, Description, Tensor

_LAYOUT = 3
"""The version of the library's answer that the structures below follow."""
_KINDS = {0: "int", 1: "uint", 2: "float", 3: "int", 4: "uint", 5: "bool"}
_U32, _U64, _VERSION = c.c_uint32, c.c_uint64, c.c_uint32 * 3


def _struct(*fields: Any) -> Any:
    """A field that is only a type is skipped."""
    return type("Struct", (c.Structure,), {"_fields_": [f if type(f) is tuple else ("_", f) for f in fields]})


def _list(name: str, item: Any) -> tuple[Any, Any]:
    return (f"{name}_count", _U32), (name, c.POINTER(item))


_Tensor = _struct(
    _U64, _U32, ("name", c.c_char_p), _U32, _U32, ("dtype", _U32), _U64 * 5, *_list("shape", _U32), _U64 * 6
)
_Graph = _struct(_U64, ("name", c.c_char_p), *_list("inputs", _Tensor), *_list("outputs", _Tensor), _U64 * 5)
_Binary = _struct(
    *(("version", _U32), _U32, _U32, ("build", c.c_char_p), _VERSION, _VERSION, c.c_char_p, _VERSION, _U64),
    *(*_list("tensors", _Tensor), *_list("graphs", _Graph), c.c_void_p, _U32, c.c_void_p, ("soc_model", _U32)),
)
_Interface = _struct(
    *(_U32, c.c_char_p, _VERSION, ("create", c.CFUNCTYPE(_U64, c.c_void_p))),
    ("read", c.CFUNCTYPE(_U64, c.c_void_p, c.c_void_p, _U64, c.c_void_p, c.c_void_p)),
)


def describe(path: Path) -> Description | None:
    """None if this release of QNN lays its answer out in another way; ValueError if `path` is no context binary."""
    name = "QnnSystem.dll" if sys.platform == "win32" else "libQnnSystem.so"
    library = c.CDLL(str(Path(onnxruntime_qnn.LIB_DIR_FULL_PATH, name)))
    providers, handle, info = c.POINTER(c.POINTER(_Interface))(), c.c_void_p(), c.POINTER(_Binary)()
    library.QnnSystemInterface_getProviders(c.byref(providers), c.byref(_U32()))
    system = providers[0][0]
    system.create(c.byref(handle))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
        start = c.addressof(c.c_char.from_buffer(data))
        if system.read(handle, start, len(data), c.byref(info), c.byref(_U64())):
            raise ValueError("it is no context binary.")
        return _description(info[0]) if info[0].version == _LAYOUT else None


def _description(binary: Any) -> Description:
    graphs = [
        DescribedGraph(
            name=graph.name.decode(),
            inputs=tuple(map(_tensor, graph.inputs[: graph.inputs_count])),
            outputs=tuple(map(_tensor, graph.outputs[: graph.outputs_count])),
        )
        for graph in binary.graphs[: binary.graphs_count]
    ]
    return Description(soc_model=binary.soc_model, build=binary.build.decode(), graphs=tuple(graphs))


def _tensor(tensor: Any) -> Tensor:
    """A type's code is its kind, then its bits written as two decimal digits: 0x416 is uint16."""
    kind, bits = divmod(tensor.dtype, 0x100)
    dtype = "bool" if _KINDS.get(kind) == "bool" else f"{_KINDS.get(kind)}{bits:x}"
    return Tensor(tensor.name.decode(), dtype, tuple(tensor.shape[: tensor.shape_count]))
