"""What a context binary says of itself, read through QNN's own system library."""

import ctypes as c
from pathlib import Path

import onnxruntime_qnn

_DTYPES = {0x216: "float16", 0x232: "float32", 0x308: "int8", 0x316: "int16", 0x408: "uint8", 0x416: "uint16"}
_U32, _VERSION = c.c_uint32, c.c_uint32 * 3


def _struct(*fields):
    return type("Struct", (c.Structure,), {"_fields_": [f if type(f) is tuple else ("_", f) for f in fields]})


def _list(name, item):
    return (f"{name}_count", _U32), (name, c.POINTER(item))


_Tensor = _struct(
    *(c.c_uint64, _U32, ("name", c.c_char_p), _U32, _U32, ("dtype", _U32), c.c_uint64 * 5),
    *(*_list("shape", _U32), c.c_uint64 * 6),
)
_Graph = _struct(
    c.c_uint64, ("name", c.c_char_p), *_list("inputs", _Tensor), *_list("outputs", _Tensor), c.c_uint64 * 5
)
_Binary = _struct(
    *(("version", _U32), _U32, _U32, ("build", c.c_char_p), _VERSION, _VERSION, c.c_char_p, _VERSION, c.c_uint64),
    *(*_list("tensors", _Tensor), *_list("graphs", _Graph), c.c_void_p, _U32, c.c_void_p, ("soc_model", _U32)),
)
_Interface = _struct(
    *(_U32, c.c_char_p, _VERSION, ("create", c.CFUNCTYPE(c.c_uint64, c.c_void_p))),
    ("read", c.CFUNCTYPE(c.c_uint64, c.c_void_p, c.c_char_p, c.c_uint64, c.c_void_p, c.c_void_p)),
)


def read_binary(path):
    """Its chip's id, and for each graph in order (name, inputs, outputs), a tensor being (name, dtype, shape)."""
    library = c.CDLL(str(Path(onnxruntime_qnn.LIB_DIR_FULL_PATH, "libQnnSystem.so")))
    providers, handle, info = c.POINTER(c.POINTER(_Interface))(), c.c_void_p(), c.POINTER(_Binary)()
    assert library.QnnSystemInterface_getProviders(c.byref(providers), c.byref(_U32())) == 0
    system, data = providers[0][0], Path(path).read_bytes()
    assert system.create(c.byref(handle)) == 0
    assert system.read(handle, data, len(data), c.byref(info), c.byref(c.c_uint64())) == 0
    binary = info[0]
    assert binary.version == 3, "this release of QNN lays its description out in another way"

    def tensors(items, count):
        return [(t.name.decode(), _DTYPES[t.dtype], t.shape[: t.shape_count]) for t in items[:count]]

    return binary.soc_model, [
        (graph.name.decode(), tensors(graph.inputs, graph.inputs_count), tensors(graph.outputs, graph.outputs_count))
        for graph in binary.graphs[: binary.graphs_count]
    ]
