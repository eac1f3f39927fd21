"""Compile what a bundle has no binary for, on the machine that runs it, and keep the result."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.files import cache_entry, key_of, replacing
from sparkport.runtime.npu.chips import Chip, find_chip


def kept_loaders(graphs: Sequence[Graph], chip: Chip) -> list[Path]:
    """Return the loaders of one cached binary for all `graphs`, or the graphs themselves if it cannot be cached."""
    compiler = version("onnxruntime"), version("onnxruntime-qnn")
    kept = cache_entry("binaries", key_of([graph.key for graph in graphs], chip, compiler))
    if not kept.exists():
        with suppress(OSError), replacing(kept) as scratch:  # another process may finish first
            scratch.mkdir()
            (_compile if len(graphs) == 1 else _compile_apart)(scratch, chip, [graph.path for graph in graphs])
    return _loaders(kept, len(graphs)) if os.access(kept, os.R_OK) else [graph.path for graph in graphs]


def _loaders(folder: Path, count: int) -> list[Path]:
    return [folder / f"graph{index}.onnx" for index in range(count)]


def _compile(folder: Path, chip: Chip, models: list[Path]) -> None:
    from sparkport.runtime.backends.htp import compile_graphs

    compile_graphs(models, _loaders(folder, len(models)), chip)


def _compile_apart(folder: Path, chip: Chip, models: list[Path]) -> None:
    """Compile in a process of its own, since the state of a shared context belongs to the whole process."""
    command: list[str | Path] = [sys.executable, "-P", "-m", __name__, folder, chip.key, *models]
    if status := subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        raise RuntimeError(f"compiling {models[0].name} ended with status {status}.")


if __name__ == "__main__":
    _compile(Path(sys.argv[1]), find_chip(sys.argv[2]), [Path(name).absolute() for name in sys.argv[3:]])
    os._exit(0)  # unloading the library at exit can crash
