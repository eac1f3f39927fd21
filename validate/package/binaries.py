"""What can be known of a package's context binaries where they cannot run."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sparkport.export.genai.record import CONFIG
from sparkport.runtime.backends.qnn import QnnBackend
from sparkport.runtime.errors import BackendError
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.npu.loaders import Ports, read_loader
from sparkport.validate.gate.record import Check


def check_binaries(folder: Path, chip: Chip) -> Check:
    [stages] = json.loads((folder / CONFIG).read_bytes())["model"]["decoder"]["pipeline"]
    on_npu = [stage for stage in stages.values() if "provider_options" in stage["session_options"]]
    try:
        with QnnBackend(compile_only=True) as qnn:
            problems = [problem for stage in on_npu for problem in _problems(folder, stage, chip, qnn)]
    except BackendError as error:
        problems = [str(error)]
    return Check.of(
        "binaries", problems, f"QNN finds all {len(on_npu)} graphs, for the {chip.name}, with genai's ports."
    )


def _problems(folder: Path, stage: dict[str, Any], chip: Chip, qnn: QnnBackend) -> Iterator[str]:
    file = stage["filename"]
    if (loader := read_loader(folder / file)) is None:
        yield f"{file} does not load a graph from a context binary."
        return
    if any({port.name for port in getattr(loader.ports, side)} != set(stage[side]) for side in ("inputs", "outputs")):
        yield f"{file} does not have the ports that {CONFIG} binds."
    if (found := qnn.describe(folder / loader.binary)) is None:
        yield f"This QNN cannot say what {loader.binary} holds. Gate with the one that compiled it."
    elif found.soc_model != chip.soc_model:
        yield f"{loader.binary} is for the chip with id {found.soc_model}, not for the {chip.name}."
    elif (loader.name, loader.used) not in {
        (g.name, Ports(frozenset(g.inputs), frozenset(g.outputs))) for g in found.graphs
    }:
        yield f"{loader.binary} does not hold the graph that {file} loads."
