"""Sessions that leave a graph's arithmetic alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxruntime as ort

from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.errors import BackendError


def quiet_telemetry() -> None:
    """Stop Windows' trace events if ORT_DISABLE_TELEMETRY is set, since that variable stops only the uploader."""
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        ort.disable_telemetry_events()


def cpu_session(
    model: Path | bytes, data_folder: Path | None = None, profile: Path | None = None
) -> ort.InferenceSession:
    """Open a session with the optimiser off.

    `data_folder` holds the external data of a model that is given as bytes.
    """
    quiet_telemetry()
    options = ort.SessionOptions()
    if data_folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    # Its optimiser would turn dequantise + MatMul into an int8 kernel, which rounds far more than the NPU.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        options.intra_op_num_threads = int(threads)
    # Many sessions take turns, so none may keep the cores spinning or hold an arena of its own.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    with _explained("load"):
        return ort.InferenceSession(
            model if isinstance(model, bytes) else str(model), options, ["CPUExecutionProvider"]
        )


def run_session(session: ort.InferenceSession, feeds: Tensors) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    with _explained("run"):
        return dict(zip(names, session.run(names, feeds), strict=True))


@contextmanager
def _explained(verb: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        raise BackendError(f"onnxruntime could not {verb} a graph: {error}") from None
