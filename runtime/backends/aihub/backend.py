"""Inference jobs on a hosted device. Each is profiled, to prove that the NPU ran every op."""

import difflib
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from sparkport.runtime.backends.aihub.account import Account, ask_to_upload
from sparkport.runtime.backends.base import Device, OpCost, Timing
from sparkport.runtime.backends.common.batch import BatchBackend
from sparkport.runtime.backends.common.binary import ContextBinary
from sparkport.runtime.backends.common.content import file_key
from sparkport.runtime.backends.common.identity import confirm_chip, recorded_name, release_of
from sparkport.runtime.backends.common.limits import time_limit
from sparkport.runtime.backends.common.logs import diagnose
from sparkport.runtime.backends.common.resume import feeds_key
from sparkport.runtime.backends.qnn import compiler_version
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.progress import note

_QUEUE_SECONDS = 3600
_IR_VERSION, _OPSET = 10, 21


class AiHubBackend(BatchBackend):
    job_bytes = 1_900_000_000  # the limit is 2 GB, with the file's own headers

    def __init__(self, name: str, chip: Chip | None) -> None:
        if not name.strip():
            raise SparkportError(
                "Name a device, as in --backend 'aihub://Samsung Galaxy S25'. See `qai-hub list-devices`."
            )
        self._account, self._limit = Account(), time_limit(_QUEUE_SECONDS)
        with self._account.calling("list its devices"):
            self._target = _choose(self._account.client.get_devices(), name)
            releases = [f.api_version for f in self._account.client.get_frameworks() if f.name.upper() == "QAIRT"]
        chipsets = [a.removeprefix("chipset:") for a in self._target.attributes if a.startswith("chipset:")]
        chip = confirm_chip(" ".join(chipsets), chip, f"aihub://{name}")
        soc = recorded_name(" ".join(chipsets), chip)
        compiler, release = compiler_version() or "0", max(releases, key=release_of, default="0")
        if release_of(release) < release_of(compiler):
            raise BackendError(
                f"AI Hub offers QAIRT {', '.join(releases) or 'in no release'}, which cannot load what QNN {compiler} "
                "compiles. Use another route until it has that release."
            )
        ask_to_upload()
        # No result is returned before its job's profile has put every op on the NPU.
        device = Device(backend=f"aihub://{name}", where="hardware", soc=soc, qnn_version=release)
        super().__init__(device, chip, {"model": self._target.name, "os": self._target.os})

    def _run_job(self, binary: ContextBinary, batch: Sequence[Tensors]) -> list[Tensors]:
        return self._job(binary, batch, len(batch))[0]

    def _time_job(self, binary: ContextBinary, feeds: Tensors, runs: int, ops: bool) -> Timing:
        _, profile = self._job(binary, [feeds], 1 + runs)
        summary = profile["execution_summary"]
        if not (times := summary.get("all_inference_times")):
            raise BackendError(f"AI Hub gave no times for {binary.label}. Run the same command again.")
        costs = [
            OpCost(name=op["name"], cost=op[key], unit="cycles" if key == "execution_cycles" else "us")
            for key in ("execution_cycles", "execution_time")
            for op in profile["execution_detail"]
            if key in op
        ]
        return Timing(
            load_seconds=summary["first_load_time"] / 1e6,
            seconds=tuple(time / 1e6 for time in times[1:] or times),
            ops=tuple(cost for cost in costs if ops and cost.unit == costs[0].unit),
        )

    def _job(self, binary: ContextBinary, batch: Sequence[Tensors], runs: int) -> tuple[list[Tensors], dict[str, Any]]:
        account, client = self._account, self._account.client
        content = file_key(binary.file), file_key(binary.loader)
        options = f"--compute_unit npu --qairt_version {self.device.qnn_version} --max_profiler_iterations {runs}"

        def submit() -> str:
            model = account.once(account.record(content), client.get_model, lambda: _upload(client, binary))
            inputs = {slot.alias: [feeds[slot.alias] for feeds in batch] for slot in binary.inputs}
            name = f"sparkport {binary.label}"
            return str(client.submit_inference_job(model, self._target, inputs, name, options, profile=True).job_id)

        record = account.record(content, self._target.name, options, list(map(feeds_key, batch)))
        with account.calling(f"run {binary.label}"):
            job = account.once(record, client.get_job, submit)
            note(f"Waiting for {job.url}")
            try:
                status = job.wait(self._limit)
            except TimeoutError:
                raise BackendError(
                    f"The job {job.url} has not finished after {self._limit} s. The same command picks it up again."
                ) from None
            data, profile = (job.download_output_data(), job.download_profile()) if status.success else (None, {})
            record.unlink(missing_ok=True)  # only a job that is still to be collected is picked up again
            if not status.success:
                reason = status.message or "it gave no reason"
                raise BackendError(f"The job {job.url} failed: {reason}{diagnose(reason).partition(chr(10))[0]}")
            if data is None:
                raise BackendError(f"The job {job.url} returned no outputs. Run the same command again.")
            _require_npu(profile, job.url)
            return _outputs(binary, data, len(batch), job.url), profile


def _choose(devices: list[Any], name: str) -> Any:
    usable = [d for d in devices if "framework:onnx" in d.attributes and "(Proxy)" not in d.name]
    usable = [d for d in usable if any(attribute.startswith("hexagon:") for attribute in d.attributes)]
    if named := [device for device in usable if device.name.lower() == name.lower()]:
        return named[-1]
    near = difflib.get_close_matches(name, sorted({device.name for device in usable}), cutoff=0)
    raise BackendError(
        f"AI Hub has no device {name!r} with a Hexagon NPU. Try {', '.join(near) or 'another'}; "
        "`qai-hub list-devices` shows all."
    )


def _upload(client: Any, binary: ContextBinary) -> str:
    """Upload a binary with its ONNX loader, which fixes the inputs' order and types. Return the model's id."""
    model = onnx.load(binary.loader)
    next(a for a in model.graph.node[0].attribute if a.name == "ep_cache_context").s = b"model.bin"
    used = {slot.alias for slot in binary.inputs}
    inputs = [port for port in model.graph.input if port.name in used]
    graph = onnx.helper.make_graph(model.graph.node, "sparkport", inputs, model.graph.output)
    opsets = [onnx.helper.make_opsetid("", _OPSET), onnx.helper.make_opsetid("com.microsoft", 1)]
    note(f"Uploading {binary.label} ({binary.file.stat().st_size:,} bytes) to AI Hub.")
    with tempfile.TemporaryDirectory(prefix="sparkport-") as scratch:
        folder = Path(scratch, "model.onnx")
        folder.mkdir()
        onnx.save(onnx.helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets), folder / "model.onnx")
        shutil.copyfile(binary.file, folder / "model.bin")
        return str(client.upload_model(str(folder), f"sparkport {binary.label}").model_id)


def _require_npu(profile: dict[str, Any], url: str) -> None:
    if not (ops := profile.get("execution_detail")):
        raise BackendError(f"The job {url} has no profile to show that the NPU ran it. Run the same command again.")
    if elsewhere := [f"{op['name']} ({op['compute_unit']})" for op in ops if op["compute_unit"] != "NPU"]:
        raise BackendError(
            f"The job {url} ran {len(elsewhere)} of {len(ops)} ops off the NPU: {', '.join(elsewhere[:5])}. "
            "Its results are not the NPU's. Try another device."
        )


def _outputs(binary: ContextBinary, data: dict[str, Any], count: int, url: str) -> list[Tensors]:
    """Match a job's outputs to the graph's by name, or by the number in `output_N`, since their order is arbitrary."""
    keys = [slot.alias for slot in binary.outputs]
    if set(keys) != data.keys():
        keys = [f"output_{index}" for index in range(len(keys))]
    results: list[Tensors] = [{} for _ in range(count)]
    for key, slot in zip(keys, binary.outputs, strict=True):
        arrays = [np.asarray(array) for array in data.get(key, ())]
        if [(array.dtype, array.shape) for array in arrays] != [(slot.dtype, slot.shape)] * count:
            raise BackendError(
                f"The job {url} returned {', '.join(data)}, which do not match the outputs of {binary.label}: "
                f"{slot.name} should be {count} of {slot.dtype} {list(slot.shape)}. Use another route."
            )
        for result, array in zip(results, arrays, strict=True):
            result[slot.name] = array
    return results
