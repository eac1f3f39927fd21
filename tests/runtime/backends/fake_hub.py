"""A fake AI Hub. Each call must fit the real client's signature, and its jobs run the upload on the real emulator."""

import inspect
import shlex
import shutil
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path

import onnx
import qai_hub
from qai_hub import client as real
from qai_hub import public_api_pb2 as pb

from sparkport.runtime.backends.qnn import compiler_version
from sparkport.runtime.bundle.graph import Graph

TOKEN = "s3cret-t0ken"
PHONE = ["chipset:qualcomm-snapdragon-8-elite-for-galaxy", "chipset:sm8750-ac", "hexagon:v79", "framework:onnx"]


def like(owner):
    """Calls are bound to the signature of the real method of the same name, and arrive by its parameters' names."""

    def bind(method):
        signature = inspect.signature(getattr(owner, method.__name__))

        @wraps(method)
        def bound(*arguments, **keywords):
            call = signature.bind(*arguments, **keywords)
            call.apply_defaults()
            return method(**call.arguments)

        return bound

    return bind


client_method, job_method = like(real.Client), like(real.InferenceJob)
_check_entries, _dtypes = real.Client._check_data_entries, real.Client._SUPPORTED_NUMPY_DTYPES


@dataclass
class Model:
    model_id: str
    graph: Graph


@dataclass
class Job:
    hub: "FakeHub"
    job_id: str
    outputs: dict
    runs: int
    url: str = "https://hub.invalid/jobs/j"

    @job_method
    def wait(self, timeout):
        assert timeout, "it would wait for ever"
        if error := self.hub.interruption:
            self.hub.interruption = None
            raise error
        state = qai_hub.JobStatus.State
        return qai_hub.JobStatus(state.FAILED if self.hub.failure else state.SUCCESS, self.hub.failure)

    @job_method
    def download_output_data(self, filename):
        return self.hub.deliver(self.outputs)

    @job_method
    def download_profile(self, filename):
        detail = pb.ProfileDetail(major_version=1, minor_version=2, cold_load_time=250_000)
        detail.all_execution_times.extend(1000 * (1 + run) for run in range(self.runs))
        for index, unit in enumerate(self.hub.units):
            compute_unit = pb.ComputeUnit.Value(f"COMPUTE_UNIT_{unit}")
            detail.layer_details.add(name=f"op{index}", compute_unit=compute_unit, execution_cycles=10 + index)
        return real._profile_pb_to_python_dict(detail)


@dataclass
class FakeHub:
    folder: Path
    emulator: object
    release: str = ".".join((compiler_version() or "").split(".")[:2])
    models: dict = field(default_factory=dict)
    jobs: list = field(default_factory=list)
    units: tuple = ("NPU", "NPU")
    failure: str | None = None
    interruption: BaseException | None = None
    _SUPPORTED_NUMPY_DTYPES = _dtypes

    def __post_init__(self):
        self.config = qai_hub.ClientConfig(TOKEN, f"https://hub.invalid/{self.folder}")
        self.deliver = lambda outputs: outputs

    @client_method
    def set_verbose(self, verbose):
        self.config.verbose = verbose

    @client_method
    def get_devices(self, **_):
        pixel = qai_hub.Device("Google Pixel 9", "15", ["chipset:google-tensor-g4", "framework:onnx"])
        return [qai_hub.Device("Samsung Galaxy S25", "15", PHONE), pixel]

    @client_method
    def get_frameworks(self):
        return [real.Framework("QAIRT", "2.9", ["default"]), real.Framework("QAIRT", self.release, ["latest"])]

    @client_method
    def upload_model(self, model, **_):
        assert real._determine_model_type(model) == qai_hub.SourceModelType.ONNX
        print(f"Uploading with {TOKEN}")
        identifier = f"m{len(list(self.folder.glob('m*')))}"
        [loader] = shutil.copytree(model, self.folder / identifier).glob("*.onnx")
        self.models[identifier] = Model(identifier, Graph(loader))
        return self.models[identifier]

    @client_method
    def get_model(self, model_id):
        if model_id not in self.models:
            raise qai_hub.UserError("Model not found.")
        return self.models[model_id]

    @client_method
    def get_job(self, job_id, job_type):
        return self.jobs[int(job_id)]

    @client_method
    def submit_inference_job(self, model, device, inputs, options, profile, **_):
        _check_entries(self, inputs)
        flags = dict(zip(*[iter(shlex.split(options))] * 2, strict=True))
        assert profile and device.name == "Samsung Galaxy S25" and flags["--qairt_version"] == self.release
        names = [port.name for port in onnx.load(model.graph.path).graph.input]
        batch = [dict(zip(names, sample, strict=True)) for sample in zip(*inputs.values(), strict=True)]  # by position
        results = self.emulator.run(model.graph, batch)
        outputs = {name: [result[name] for result in results] for name in results[0]}
        self.jobs.append(Job(self, str(len(self.jobs)), outputs, int(flags["--max_profiler_iterations"])))
        return self.jobs[-1]
