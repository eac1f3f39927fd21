"""Send a device the files that it lacks, and run them in its worker."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sparkport.runtime.backends.common.content import file_key
from sparkport.runtime.backends.common.identity import loadable_binary
from sparkport.runtime.backends.common.resume import KeptResults
from sparkport.runtime.backends.ssh.connection import connect
from sparkport.runtime.backends.worker.client import WorkerBackend
from sparkport.runtime.bundle.bundle import MANIFEST, Bundle, write_manifest
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.progress import track

_PIECE_BYTES = 8 << 20


class SshBackend(WorkerBackend):
    def __init__(self, address: str, chip: Chip | None) -> None:
        super().__init__(connect(address), f"ssh://{address}", chip)
        self._kept = KeptResults(self)
        self.sent_bytes = 0

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        return self._kept.run(graph, batch, partial(self._run_each, graph))

    def close(self) -> None:
        if not self._worker.close.alive:  # it was lost, perhaps between two batches
            self._kept.keep()
        self._kept.close()
        super().close()

    def _place_graph(self, graph: Graph) -> Graph:
        if binary := loadable_binary(graph, self.device):
            folder = self._send({file.name: file for file in (binary.loader, binary.binary)})
            there = replace(binary, loader=folder / binary.loader.name, binary=folder / binary.binary.name)
            return Graph(there.loader, key=graph.key, binaries=(there,))
        folder = self._send({file.name: file for file in (graph.path, *graph.data)})
        return replace(graph, path=folder / graph.path.name, data=(), binaries=())

    def _place_bundle(self, bundle: Bundle) -> str:
        """Send a bundle without the binaries that this device cannot load, and return its folder there."""
        manifest = bundle.manifest
        graphs = (graph for part in manifest.slices for graph in bundle.graphs(part))
        loadable = {binary.binary for graph in graphs if (binary := loadable_binary(graph, self.device))}
        binaries = tuple(binary for binary in manifest.binaries if bundle.folder / binary.file in loadable)
        unused = {name for b in manifest.binaries if b not in binaries for name in (b.file, *b.graphs.values())}
        files = {name: record for name, record in manifest.files.items() if name not in unused}
        with tempfile.TemporaryDirectory(prefix="sparkport-") as folder:
            write_manifest(Path(folder), manifest.replace(binaries=binaries, files=files))
            return self._send({MANIFEST: Path(folder, MANIFEST)} | {n: bundle.path(n) for n in files}).as_posix()

    def _send(self, files: Mapping[str, Path]) -> Path:
        """Send the files that the device lacks, and return the folder there that holds them under these names."""
        hashes = {name: file_key(path) for name, path in files.items()}
        sources = {hashes[name]: path for name, path in files.items()}
        held = self._worker.call("list its files", "held", list(sources))
        pieces = [
            (sha256, path, offset)
            for (sha256, path), start in zip(sources.items(), held, strict=True)
            for offset in range(start, path.stat().st_size, _PIECE_BYTES)
        ]
        for sha256, path, offset in track(pieces, f"Sending to {self.device.backend}") if pieces else ():
            data = np.fromfile(path, np.uint8, min(_PIECE_BYTES, path.stat().st_size - offset), offset=offset)
            self._worker.call(f"store {path.name}", "append", sha256, offset, data)
            self.sent_bytes += data.size
        return Path(self._worker.call("store the files", "assemble", hashes))
