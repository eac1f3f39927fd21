"""Find out what this machine, or a back end, can do."""

import platform
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.base import Backend, Device
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.errors import BackendError
from sparkport.runtime.schema import Record

_PACKAGES = ("sparkport", "numpy", "onnx", "onnxruntime", "onnxruntime-qnn", "torch", "transformers", "qai-hub")
# With this step no sum can leave the output's range, and a right answer is off by its rounding alone.
_SIZE, _ZERO, _STEP = 32, 32768, 4096
_STEPS_ALLOWED = 2


class Check(Record):
    """One finding of `doctor`. A failed one's detail holds its fix; `absent` is what this platform need not have."""

    name: str
    status: Literal["ok", "failed", "absent"]
    detail: str
    device: Device | None = None


class Diagnosis(Record):
    format_version: int = 1
    ok: bool
    platform: str
    versions: dict[str, str | None]
    checks: tuple[Check, ...]


def diagnose(backend: str | None = None, soc: str | None = None) -> Diagnosis:
    """Check one back end, or without `backend` everything that this machine has."""
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    with tempfile.TemporaryDirectory(prefix="sparkport-") as folder:
        probe = Probe(Path(folder))
        checks = tuple(_route(backend, soc, probe) if backend is not None else _machine(soc, probe, versions))
    ok = all(check.status != "failed" for check in checks)
    return Diagnosis(ok=ok, platform=sysconfig.get_platform(), versions=versions, checks=checks)


class Probe:
    """One MatMul of 16-bit activations and 8-bit weights, in whole numbers, so that its answer is known exactly."""

    def __init__(self, folder: Path) -> None:
        self._weights = np.random.default_rng(0).integers(-127, 128, (_SIZE, _SIZE)).astype(np.int8)
        constants: dict[str, object] = {
            "w": self._weights,
            "one": np.float32(1),
            "zero": np.uint16(_ZERO),
            "w_zero": np.int8(0),
        }
        constants["step"] = np.float32(_STEP)
        nodes = [
            helper.make_node("DequantizeLinear", ["x", "one", "zero"], ["x_float"]),
            helper.make_node("DequantizeLinear", ["w", "one", "w_zero"], ["w_float"]),
            helper.make_node("MatMul", ["x_float", "w_float"], ["y_float"], "probe"),
            helper.make_node("QuantizeLinear", ["y_float", "step", "zero"], ["y"]),
        ]
        x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.UINT16, [1, _SIZE])] for name in "xy")
        tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
        body = helper.make_graph(nodes, "probe", x, y, tensors)
        self.graph = Graph(folder / "probe.onnx")
        onnx.save(helper.make_model(body, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), self.graph.path)

    def run(self, backend: Backend) -> str:
        x = np.random.default_rng().integers(-_ZERO, _ZERO, (1, _SIZE))  # fresh, so that no kept result can answer
        [outputs] = backend.run(self.graph, [{"x": (x + _ZERO).astype(np.uint16)}])
        error = np.abs(outputs["y"].astype(int) - _ZERO - x @ self._weights / _STEP).max()
        if error > _STEPS_ALLOWED:
            raise BackendError(
                f"A test MatMul came out {error:.0f} quantisation steps wrong. Check that --soc names the device's "
                "chip, and update its NPU driver."
            )
        return f"a test MatMul is right to within {error:.1f} quantisation steps"


def _machine(soc: str | None, probe: Probe, versions: dict[str, str | None]) -> Iterator[Check]:
    if versions["torch"] and versions["transformers"]:
        yield Check(name="reference", status="ok", detail="torch and transformers are installed")
    else:
        advice = "no torch or transformers: use --reference FILE, or `pip install 'sparkport[reference]'`"
        yield Check(name="reference", status="absent", detail=advice)
    yield from _route("cpu", soc, probe)
    if sysconfig.get_platform().startswith("macosx"):
        yield Check(name="qnn", status="absent", detail="there is no QNN for macOS: use cpu, or a device")
    else:
        yield from _route("qnn", soc, probe)


def _route(name: str, soc: str | None, probe: Probe) -> Iterator[Check]:
    step = name
    try:
        with open_backend(name, soc) as backend:
            device = backend.device
            facts = {"chip": device.soc, "QNN": device.qnn_version, **backend.details}
            detail = ", ".join([device.where, *(f"{key} {value}" for key, value in facts.items() if value)])
            yield Check(name=step, status="ok", detail=detail, device=device)
            step = f"{name} probe"
            yield Check(name=step, status="ok", detail=probe.run(backend))
    except BackendError as error:
        yield Check(name=step, status="failed", detail=str(error))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
