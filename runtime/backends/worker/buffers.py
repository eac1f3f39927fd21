"""Run a session on buffers that stay in one place, so that the NPU can share them with the CPU."""

import ctypes
import weakref
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import DTypeLike

from sparkport.runtime.backends.cpu.session import run_session
from sparkport.runtime.bundle.encoding import Array, Tensors


def shared_memory(npu: Any) -> ort.OrtMemoryInfo | None:
    """Return the NPU's shared memory, if the provider lets Python allocate from it. Release 2.7 does not."""
    try:
        memory = npu.memory_info(ort.OrtDeviceMemoryType.HOST_ACCESSIBLE)
        if memory is not None:
            ort.OrtValue.ortvalue_from_shape_and_type([1], np.uint8, memory_info=memory)
    except Exception:  # onnxruntime's errors share no base class
        return None
    return memory


class Buffers:
    """Arrays that sessions read where they lie: in `memory`, or else in ordinary memory."""

    def __init__(self, memory: ort.OrtMemoryInfo | None = None) -> None:
        self._where = {} if memory is None else {"memory_info": memory}
        self._values: dict[int, ort.OrtValue] = {}
        self.copied_bytes = 0
        """The bytes that all sessions have copied into and out of these buffers."""

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an uninitialised array that sessions can read in place."""
        value = ort.OrtValue.ortvalue_from_shape_and_type(list(shape), np.dtype(dtype).type, **self._where)
        memory: Any = (ctypes.c_byte * value.tensor_size_in_bytes()).from_address(value.data_ptr())
        memory.owner = value  # a view may outlive the array
        array = np.frombuffer(memory, dtype).reshape(shape)
        self._values[id(array)] = value
        weakref.finalize(array, self._values.pop, id(array))
        return array

    def value(self, array: Array) -> ort.OrtValue | None:
        """Return the OrtValue behind an array that `allocate` gave, or None for any other array."""
        return self._values.get(id(array))

    def copy(self, source: Array, target: Array) -> Array:
        target[...] = source
        self.copied_bytes += source.nbytes
        return target


class BoundSession:
    """A session that reads inputs in `buffers` without a copy, so a cache costs only its new entries."""

    def __init__(self, session: ort.InferenceSession, buffers: Buffers) -> None:
        self._session, self._buffers, self._binding = session, buffers, session.io_binding()
        self._inputs, self._outputs = _ports(session.get_inputs()), _ports(session.get_outputs())
        self._own: Tensors = {}

    def __call__(self, feeds: Tensors) -> Tensors:
        buffers, binding = self._buffers, self._binding
        if all(buffers.value(array) is None for array in feeds.values()):
            return run_session(self._session, feeds)
        for name, (shape, dtype) in self._inputs.items():
            if name not in feeds or (feeds[name].shape, feeds[name].dtype) != (shape, dtype):
                raise ValueError(f"the input {name} must be {dtype} {list(shape)}.")
            if (value := buffers.value(feeds[name])) is None:
                value = buffers.value(buffers.copy(feeds[name], self._buffer(name, shape, dtype)))
            binding.bind_ortvalue_input(name, value)
        for name, port in self._outputs.items():
            if name not in self._own:
                binding.bind_ortvalue_output(name, buffers.value(self._buffer(name, *port)))
        self._session.run_with_iobinding(binding)
        binding.clear_binding_inputs()  # or it would keep a cache alive that the host has left
        return {name: buffers.copy(self._own[name], np.empty(*port)) for name, port in self._outputs.items()}

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        if name not in self._own:
            self._own[name] = self._buffers.allocate(shape, dtype)
        return self._own[name]


def _ports(ports: list[Any]) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    names = {port.name: port.type.removeprefix("tensor(").removesuffix(")") for port in ports}
    return {p.name: (tuple(p.shape), np.dtype("float32" if names[p.name] == "float" else names[p.name])) for p in ports}
