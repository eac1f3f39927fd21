"""Jobs for qnn-net-run: push a context binary and raw inputs, run, and pull the raw outputs."""

import json
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from sparkport.runtime.backends.adb.phone import HOME, Phone
from sparkport.runtime.backends.adb.sdk import GET_IT, VIEWER, find_sdk
from sparkport.runtime.backends.base import Device, Timing
from sparkport.runtime.backends.common.batch import BatchBackend
from sparkport.runtime.backends.common.binary import ContextBinary, Slot
from sparkport.runtime.backends.common.content import file_key
from sparkport.runtime.backends.common.identity import confirm_chip, recorded_name, release_of
from sparkport.runtime.backends.common.logs import Event, op_cycles, profile_events
from sparkport.runtime.backends.qnn import compiler_version
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.errors import BackendError
from sparkport.runtime.files import key_of
from sparkport.runtime.npu.chips import Chip

_QUESTIONS = {
    "chip": "getprop ro.soc.model",
    "machine": "uname -m",
    "virtual": "getprop ro.kernel.qemu; getprop ro.boot.qemu",
    "model": "getprop ro.product.model",
    "android": "getprop ro.build.version.release",
}
# Only the HTP's extension sets the NPU's clocks. The first file names it, and the second is its own.
_CONFIGS = {
    "config.json": {
        "backend_extensions": {"shared_library_path": "libQnnHtpNetRunExtensions.so", "config_file_path": "in/htp.json"}
    },
    "htp.json": {"devices": [{"cores": [{"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}]}]},
}


class AdbBackend(BatchBackend):
    job_bytes = 1 << 30

    def __init__(self, serial: str, chip: Chip | None) -> None:
        self._phone = phone = Phone(serial)
        script = "; ".join(f'echo "{key}=$(echo $({command}))"' for key, command in _QUESTIONS.items())
        lines = (line.partition("=") for line in phone.shell("describe itself", script).splitlines())
        facts = dict.fromkeys(_QUESTIONS, "") | {key: value for key, _, value in lines}
        chip = confirm_chip(facts["chip"], chip, phone.name)
        sdk, compiler = find_sdk(), compiler_version()
        if compiler and release_of(sdk.version) < release_of(compiler):
            raise BackendError(
                f"The QAIRT SDK in {sdk.root} is version {sdk.version}, and cannot load what QNN {compiler} compiles. "
                f"It must be at least as new. {GET_IT}"
            )
        self._tools = sdk.files(chip)
        self._stored: set[str] = set()
        # The ARM build of QNN has no emulator: whatever it runs, the NPU ran.
        real = facts["machine"] == "aarch64" and "1" not in facts["virtual"]
        soc = recorded_name(facts["chip"], chip)
        device = Device(backend=phone.name, where="hardware" if real else "emulated", soc=soc, qnn_version=sdk.version)
        self.loads_shared = real
        super().__init__(device, chip, {key: facts[key] for key in ("model", "android", "machine")})

    def _run_job(self, binary: ContextBinary, batch: Sequence[Tensors]) -> list[Tensors]:
        with self._job(binary, batch) as (_, job, local):
            self._phone.pull(f"{job}/out", local)
            return [{slot.name: _read(local, i, slot, binary) for slot in binary.outputs} for i in range(len(batch))]

    def _time_job(self, binary: ContextBinary, feeds: Tensors, runs: int, ops: bool) -> Timing:
        if all(tool.name != VIEWER for tool in self._tools):
            raise BackendError(f"The QAIRT SDK lacks bin/aarch64-android/{VIEWER}. Unpack all of it again.")
        events = [e for e in self._events(binary, feeds, 1 + runs, "basic") if (e.source, e.unit) == ("NETRUN", "US")]
        loads, seconds = ([e.value / 1e6 for e in events if e.message == kind] for kind in ("INIT", "EXECUTE"))
        if not loads or len(seconds) < 2:
            raise BackendError(f"{VIEWER} gave no times for {binary.label}. Try another release of the QAIRT SDK.")
        costs = op_cycles(self._events(binary, feeds, 2, "detailed")) if ops else ()
        return Timing(load_seconds=sum(loads), seconds=tuple(seconds[1:]), ops=costs)

    def _events(self, binary: ContextBinary, feeds: Tensors, runs: int, level: str) -> list[Event]:
        flags = f" --profiling_level {level} --num_inferences {runs} --keep_num_outputs 1"
        with self._job(binary, [feeds], flags) as (tools, job, local):
            command = f"{tools}/{VIEWER} --input_log out/qnn-profiling-data_0.log --output profile.csv"
            self._phone.execute("read its profile", _setup(tools, job), command)
            self._phone.pull(f"{job}/profile.csv", local)
            return profile_events((local / "profile.csv").read_text(errors="replace"))

    @contextmanager
    def _job(self, binary: ContextBinary, batch: Sequence[Tensors], flags: str = "") -> Iterator[tuple[str, str, Path]]:
        """Run the batch, and yield the tools' folder, the job's folder on the device, and a scratch folder here."""
        phone, job = self._phone, f"{HOME}/jobs/{uuid.uuid4().hex}"
        # A job whose connection dropped could not tidy up.
        stale = f"find {HOME}/jobs -mindepth 1 -maxdepth 1 -mmin +{phone.limit // 10 + 60} -exec rm -rf {{}} +"
        phone.shell("make its folder", f"mkdir -p {job} && {{ {stale}; true; }}")
        try:
            tools = self._store(f"sdk-{key_of(*map(file_key, self._tools))}", {t.name: t for t in self._tools}, job)
            context = self._store(f"binary-{file_key(binary.file)[:32]}", {"context.bin": binary.file}, job)
            lists = ",".join("in/list.txt" if i == binary.index else "__" for i in range(binary.count))
            command = (
                f"{tools}/qnn-net-run --backend libQnnHtp.so --retrieve_context {context}/context.bin "
                f"--input_list {lists} --output_dir out --use_native_input_files --use_native_output_files "
                f"--config_file in/config.json --perf_profile burst{flags}"
            )
            with tempfile.TemporaryDirectory(prefix="sparkport-") as local:
                _write_inputs(Path(local, "in"), batch)
                phone.push(Path(local, "in"), job)
                phone.execute(f"run {binary.label}", _setup(tools, job), command)
                yield tools, job, Path(local)
        finally:
            with suppress(BackendError):
                phone.shell("tidy up", f"rm -rf {job}")

    def _store(self, name: str, files: dict[str, Path], job: str) -> str:
        """Push files to a folder that is named after its content, unless it exists. It appears whole or not at all."""
        phone, folder, scratch = self._phone, f"{HOME}/{name}", f"{job}/{name}"
        if name not in self._stored and not phone.shell("look", f"if [ -d {folder} ]; then echo there; fi"):
            phone.shell("make its folder", f"mkdir {scratch}")
            for target, file in files.items():
                phone.push(file, f"{scratch}/{target}")
            phone.shell("store the files", f"chmod 755 {scratch}/* && {{ [ -d {folder} ] || mv {scratch} {HOME}; }}")
        self._stored.add(name)
        return folder


def _setup(tools: str, job: str) -> str:
    """Return the shell commands that put our libraries before the phone's older ones.

    The NPU's path uses semicolons.
    """
    npu = f"{tools};/vendor/dsp/cdsp;/vendor/lib/rfsa/adsp;/system/lib/rfsa/adsp;/dsp"
    return f"cd {job} && export LD_LIBRARY_PATH={tools} ADSP_LIBRARY_PATH='{npu}'"


def _write_inputs(folder: Path, batch: Sequence[Tensors]) -> None:
    folder.mkdir()
    for name, config in _CONFIGS.items():
        (folder / name).write_text(json.dumps(config))
    lines = []
    for index, feeds in enumerate(batch):
        for alias, array in feeds.items():
            (folder / f"{index}_{alias}.raw").write_bytes(array.tobytes())
        lines.append(" ".join(f"{alias}:=in/{index}_{alias}.raw" for alias in feeds) + "\n")
    (folder / "list.txt").write_bytes("".join(lines).encode())


def _read(local: Path, index: int, slot: Slot, binary: ContextBinary) -> Array:
    # A binary of several graphs gets a folder for each.
    found = (
        file for ending in ("_native", "") for file in local.glob(f"out/**/Result_{index}/{slot.alias}{ending}.raw")
    )
    file = next(found, None)
    if file is None or file.stat().st_size != slot.nbytes:
        raise BackendError(
            f"qnn-net-run left no whole {slot.name} for {binary.label}. Check that the device has free space."
        )
    return np.fromfile(file, slot.dtype).reshape(slot.shape)
