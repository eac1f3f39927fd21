"""Open a package in genai, on the CPU or on QNN."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sparkport.export.genai.layout import Layout
from sparkport.export.genai.pipeline import HOST_OPTIONS, slice_options
from sparkport.export.genai.record import CONFIG, PackageRecord
from sparkport.export.genai.slices import BINARIES, renamed_graph, write_graphs
from sparkport.runtime.backends.base import Device
from sparkport.runtime.backends.worker.connection import Connection
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.files import child_environment
from sparkport.runtime.npu.chips import Chip, find_chip
from sparkport.runtime.text import read_json


def runs_binaries(record: PackageRecord, device: Device) -> bool:
    """Whether the device can load the package's own context binaries."""
    if record.soc is None or device.soc is None or find_chip(device.soc).key != record.soc:
        return False
    return device.where == "hardware" or (not record.shared_weights and device.qnn_version == record.qnn_version)


def start_genai(folder: Path, on_qnn: bool) -> Connection:
    command = [sys.executable, "-P", "-m", "sparkport.validate.gate.genai.service"]
    genai = Connection(command, child_environment(), "genai")
    try:
        genai.call("load the package", "open", folder, on_qnn)
    except BaseException:
        genai.close()
        raise
    return genai


@contextmanager
def opened(folder: Path, record: PackageRecord, device: Device, bundle: Bundle | None) -> Iterator[Connection]:
    """The package itself where the device can run it; else a copy in which only the slices differ."""
    chip = find_chip(device.soc) if device.soc else None
    with ExitStack() as stack:
        if (chip or record.soc) and not runs_binaries(record, device):
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sparkport-")))
            folder = _stand_in(folder, record, chip, bundle, copy)
        genai = start_genai(folder, chip is not None)
        stack.callback(genai.close)
        yield genai


def read_configs(folder: Path, record: PackageRecord) -> dict[str, Any]:
    """Return each of the package's genai configs by its file's name."""
    names = (name for name in record.files if Path(name).match("*config*.json"))
    configs = {name: read_json(folder / name) for name in names}
    return {name: x for name, x in configs.items() if "pipeline" in x.get("model", {}).get("decoder", {})}


def write_slices(record: PackageRecord, bundle: Bundle, folder: Path) -> dict[str, Graph]:
    """Write the graphs that the package's binaries were compiled from, and return them by name, in that order."""
    layout = Layout(bundle, record.context)
    paths = {path: part for part in layout.slices for path in write_graphs(layout, part, folder)}
    return {path.name: renamed_graph(bundle, part, path) for path, part in paths.items()}


def _stand_in(folder: Path, record: PackageRecord, chip: Chip | None, bundle: Bundle | None, copy: Path) -> Path:
    for name in record.files:
        if not Path(name).match(BINARIES):
            shutil.copyfile(folder / name, copy / name)
    if record.soc:
        assert bundle is not None
        write_slices(record, bundle, copy)
    config = json.loads((copy / CONFIG).read_bytes())
    for stage in config["model"]["decoder"]["pipeline"][0].values():
        if stage["session_options"] != HOST_OPTIONS:
            stage["session_options"] = slice_options(chip)
    (copy / CONFIG).write_bytes(json.dumps(config).encode())
    return copy
