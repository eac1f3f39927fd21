"""Which graphs an NPU must load together, so that it holds their weights once."""

from collections.abc import Iterator
from pathlib import Path

from sparkport.runtime.backends.base import Device
from sparkport.runtime.backends.common.identity import loadable_binary
from sparkport.runtime.backends.worker.first_use import kept_loaders
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.npu.chips import find_chip


def shared_loaders(bundle: Bundle, device: Device) -> Iterator[dict[Graph, Path]]:
    """Yield the loaders of each slice's shared binary, compiling it if the bundle has none. The emulator gets none."""
    chip = find_chip(str(device.soc))
    for part in bundle.manifest.slices if device.where == "hardware" and chip.shares_weights else ():
        graphs = bundle.graphs(part)
        shipped = {graph: binary for graph in graphs if (binary := loadable_binary(graph, device))}
        if len(shipped) == len(graphs):
            yield {graph: binary.loader for graph, binary in shipped.items() if binary.shared}
        elif len(graphs) > 1:
            yield dict(zip(graphs, kept_loaders(graphs, chip), strict=True))
