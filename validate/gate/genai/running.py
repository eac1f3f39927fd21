"""Open a package in genai, on the CPU or on QNN."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sparkport.export.genai.clients import DESCRIPTION
from sparkport.export.genai.package import runs_binaries
from sparkport.export.genai.pipeline import HOST_OPTIONS, slice_options
from sparkport.export.genai.record import PackageRecord
from sparkport.export.genai.slices import BINARIES, renamed_graph, write_graphs
from sparkport.export.genai.writer import layouts_of
from sparkport.runtime.backends.base import Device
from sparkport.runtime.backends.worker.connection import Connection
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.files import child_environment
from sparkport.runtime.npu.chips import Chip, find_chip
from sparkport.runtime.text import read_json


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
def runnable(folder: Path, record: PackageRecord, device: Device, bundle: Bundle | None) -> Iterator[Path]:
    """Give the package itself where the device can run it, and else a copy in which only the slices differ."""
    chip = find_chip(device.soc) if device.soc else None
    if not (chip or record.soc) or runs_binaries(record, device):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="sparkport-") as copy:
        yield _stand_in(folder, record, chip, bundle, Path(copy))


def read_configs(folder: Path, record: PackageRecord) -> dict[str, Any]:
    """Return each of the package's genai configs by its file's name."""
    names = (name for name in record.files if Path(name).match("*config*.json"))
    configs = {name: read_json(folder / name) for name in names}
    return {name: x for name, x in configs.items() if "pipeline" in x.get("model", {}).get("decoder", {})}


def write_slices(record: PackageRecord, bundle: Bundle, folder: Path) -> dict[str, Graph]:
    """Write the graphs that the package's binaries were compiled from, and return them by name, in that order."""
    layouts = layouts_of(bundle, record)
    paths = {path: part for part in bundle.manifest.slices for path in write_graphs(layouts, part, folder)}
    return {path.name: renamed_graph(bundle, part, path) for path, part in paths.items()}


def _stand_in(folder: Path, record: PackageRecord, chip: Chip | None, bundle: Bundle | None, copy: Path) -> Path:
    for name in record.files:
        if not Path(name).match(BINARIES):
            shutil.copyfile(folder / name, copy / name)
    if record.soc:
        assert bundle is not None
        write_slices(record, bundle, copy)
    for name, config in read_configs(copy, record).items():
        [stages] = config["model"]["decoder"]["pipeline"]
        for key, stage in list(stages.items()):
            if stage["session_options"] != HOST_OPTIONS:
                stage["session_options"] = slice_options(chip)
                if chip and not (stage["run_on_prompt"] or stage["run_on_token_gen"]):
                    del stages[key]  # it is there only to take its graph from a shared binary
        (copy / name).write_bytes(json.dumps(config).encode())
    if record.client_contexts:
        (copy / DESCRIPTION).write_text(json.dumps(read_json(folder / DESCRIPTION) | {"soc": chip and chip.key}))
    return copy
