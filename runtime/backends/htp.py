"""Sessions on the QNN execution provider. The library prints and can crash, so only a worker imports this."""

import contextlib
import ctypes
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort
import onnxruntime_qnn

from sparkport.runtime.backends.cpu.session import quiet_telemetry
from sparkport.runtime.errors import BackendError
from sparkport.runtime.npu.chips import Chip

QNN_VERSION: str = onnxruntime_qnn.build_and_package_info.qnn_version
_BOARD_FOLDERS = "/usr/lib/rfsa/adsp;/usr/lib/dsp/cdsp;/dsp"


@cache
def _devices() -> list[Any]:
    quiet_telemetry()
    if sysconfig.get_platform() == "linux-aarch64":
        # The NPU loads its half of the library from here, and the board's own copy may be older.
        folders = [onnxruntime_qnn.LIB_DIR_FULL_PATH, os.environ.get("ADSP_LIBRARY_PATH") or _BOARD_FOLDERS]
        os.environ["ADSP_LIBRARY_PATH"] = ";".join(folders)
    ort.register_execution_provider_library(onnxruntime_qnn.EP_NAME, onnxruntime_qnn.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == onnxruntime_qnn.EP_NAME]


def real_npu() -> Any | None:
    """Return the provider's device for a physical NPU, ignoring the virtual one that it makes up to compile on."""
    if sysconfig.get_platform() == "linux-aarch64":
        try:  # QNN lists an NPU wherever the device file exists, though it cannot start one without this
            ctypes.CDLL("libcdsprpc.so")
        except OSError:
            return None
    for entry in _devices():
        if entry.device.type == ort.OrtHardwareDeviceType.NPU and entry.device.metadata.get("is_virtual") != "1":
            return entry
    return None


def open_session(
    model: Path, chip: Chip, entries: Mapping[str, str] = {}, provider: Mapping[str, str] = {}
) -> ort.InferenceSession:
    """Open a session that runs every op on the NPU, or raise an error."""
    settings = {
        "backend_type": "htp",  # on Windows, a `backend_path` with letters beyond ASCII does not open
        "offload_graph_io_quantization": "0",
        "soc_model": str(chip.soc_model),
        "htp_arch": str(chip.htp),
        "vtcm_mb": str(chip.vtcm_mb),  # without it, a binary asks for 4 on every chip
        "htp_graph_finalization_optimization_mode": "3",
        **provider,
    }
    # The path goes into a binary, which should be the same bytes wherever it is built. And on Windows, QNN crashes
    # on a binary whose path has letters beyond the code page.
    with contextlib.chdir(model.parent):
        try:
            session = ort.InferenceSession(model.name, _options(entries, settings), enable_fallback=False)
        except Exception as error:
            if "fallback to CPU" in str(error):
                # Only the verbose log says which op was refused. With `entries` it would trip over its first output.
                options = _options({}, settings)
                options.log_severity_level = 0
                ort.InferenceSession(model.name, options, enable_fallback=False)
            raise
    session.disable_fallback()
    return session


def _options(entries: Mapping[str, str], settings: dict[str, str]) -> ort.SessionOptions:
    if not _devices():  # on x86-64 the provider makes one up
        raise BackendError(
            "On this platform QNN needs an NPU even to compile, and finds none. "
            "Compile on an x86-64 PC, or on a Snapdragon with its NPU driver."
        )
    options = ort.SessionOptions()
    for key, value in {"session.disable_cpu_ep_fallback": "1", **entries}.items():
        options.add_session_config_entry(key, value)
    options.add_provider_for_devices([npu] if (npu := real_npu()) else _devices(), settings)
    return options


def compile_graphs(
    models: Sequence[Path], loaders: Sequence[Path], chip: Chip, provider: Mapping[str, str] = {}
) -> None:
    """Write one context binary for all `models`, beside the first of the ONNX files `loaders` that load from it."""
    if sys.platform == "win32" and not str(loaders[0]).isascii():
        _compile_nearby(models, loaders, chip, provider)
        return
    for model, loader in zip(models, loaders, strict=True):
        entries = {"ep.context_enable": "1", "ep.context_embed_mode": "0", "ep.context_file_path": str(loader)}
        if len(models) > 1:
            entries |= {"ep.share_ep_contexts": "1", "ep.stop_share_ep_contexts": str(int(model == models[-1]))}
        open_session(model, chip, entries, provider)


def _compile_nearby(models: Sequence[Path], loaders: Sequence[Path], chip: Chip, provider: Mapping[str, str]) -> None:
    """Compile from copies in a scratch folder, since on Windows QNN cannot write to a path beyond ASCII."""
    import onnx  # a device that is reached by ssh need not have it

    with tempfile.TemporaryDirectory(dir=loaders[0].parent, ignore_cleanup_errors=True) as scratch:
        (out := Path(scratch, "out")).mkdir()
        tensors = (
            tensor for model in models for tensor in onnx.load(model, load_external_data=False).graph.initializer
        )
        data = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
        for file in (*models, *(models[0].parent / name for name in data)):
            shutil.copy(file, scratch)
        copies = [Path(scratch, model.name) for model in models]
        compile_graphs(copies, [Path(out.name, loader.name) for loader in loaders], chip, provider)
        for file in out.iterdir():
            file.replace(loaders[0].parent / file.name)
