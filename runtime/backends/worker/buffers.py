"""Run a session on buffers that stay in one place, so that the NPU can share them with the CPU."""

import ctypes
from typing import Any

import numpy as np
import onnxruntime as ort

from sparkport.runtime.bundle.encoding import Array, Tensors


def shared_memory(npu: Any) -> ort.OrtMemoryInfo | None:
    """The NPU's shared memory, if the provider lets Python allocate from it. Release 2.7 keeps it to itself."""
    try:
        memory = npu.memory_info(ort.OrtDeviceMemoryType.HOST_ACCESSIBLE)
        if memory is not None:
            ort.OrtValue.ortvalue_from_shape_and_type([1], np.uint8, memory_info=memory)
    except Exception:  # onnxruntime's errors share no base class
        return None
    return memory


class BoundSession:
    def __init__(self, session: ort.InferenceSession, memory: ort.OrtMemoryInfo) -> None:
        self._session, self._memory, self._binding = session, memory, session.io_binding()
        self._values: list[ort.OrtValue] = []
        self._inputs = {port.name: self._bind(port, self._binding.bind_ortvalue_input) for port in session.get_inputs()}
        self._outputs = {p.name: self._bind(p, self._binding.bind_ortvalue_output) for p in session.get_outputs()}

    def __call__(self, feeds: Tensors) -> Tensors:
        for name, buffer in self._inputs.items():
            if (feeds[name].dtype, feeds[name].shape) != (buffer.dtype, buffer.shape):
                raise ValueError(f"the input {name} must be {buffer.dtype} {list(buffer.shape)}.")
            buffer[...] = feeds[name]
        self._session.run_with_iobinding(self._binding)
        return {name: buffer.copy() for name, buffer in self._outputs.items()}

    def _bind(self, port: Any, bind: Any) -> Array:
        name = port.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype("float32" if name == "float" else name)
        value = ort.OrtValue.ortvalue_from_shape_and_type(port.shape, dtype.type, memory_info=self._memory)
        bind(port.name, value)
        self._values.append(value)
        memory = (ctypes.c_byte * value.tensor_size_in_bytes()).from_address(value.data_ptr())
        return np.frombuffer(memory, dtype).reshape(port.shape)
