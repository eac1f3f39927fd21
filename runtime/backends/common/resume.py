"""Keep a device's results as they arrive, so that a run that was cut off can go on from them."""

import hashlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.backends.common.content import graph_key
from sparkport.runtime.backends.worker import wire
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.errors import BackendError
from sparkport.runtime.files import cache_entry, key_of, replacing
from sparkport.runtime.progress import note


def feeds_key(feeds: Tensors) -> str:
    hashes = {name: hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for name, array in feeds.items()}
    return key_of(*((name, feeds[name].dtype.str, feeds[name].shape, hashes[name]) for name in sorted(feeds)))


class KeptResults:
    """The results of a run in progress. They are deleted when it ends well, and reused only after an interruption."""

    def __init__(self, backend: Backend) -> None:
        self._device = backend.device
        self._used: set[Path] = set()
        self._resumed = False
        self._forget = weakref.finalize(self, _forget, self._used)

    def close(self) -> None:
        if isinstance(sys.exception(), KeyboardInterrupt):
            self.keep()
        self._forget()

    def run(
        self, graph: Graph, batch: Sequence[Tensors], compute: Callable[[Sequence[Tensors]], Iterable[Tensors]]
    ) -> list[Tensors]:
        """Return the batch's outputs, from an interrupted run where there are some.

        `compute` yields the rest, in order.
        """
        folder = cache_entry("results", key_of(self._device, graph_key(graph)))
        files = [folder / feeds_key(feeds) for feeds in batch]
        results = dict(self._earlier(files))
        left = [index for index in range(len(batch)) if index not in results]
        self._used.update(files)
        try:
            for index, outputs in zip(left, compute([batch[i] for i in left]) if left else (), strict=True):
                results[index] = outputs
                with replacing(files[index]) as scratch, scratch.open("wb") as file:
                    wire.send(file, outputs)
        except BaseException as error:
            self.keep()
            if isinstance(error, BackendError) and any(file.exists() for file in self._used):
                raise BackendError(
                    f"{error}\nThe results so far are kept: the same command goes on from them."
                ) from None
            raise
        return [results[index] for index in range(len(batch))]

    def keep(self) -> None:
        """Leave the results on disk for the next run."""
        self._forget.detach()

    def _earlier(self, files: list[Path]) -> Iterator[tuple[int, Tensors]]:
        for index, path in enumerate(files):
            if path in self._used:
                continue
            try:
                with path.open("rb") as file:
                    outputs = wire.receive(file)
            except (OSError, EOFError, ValueError, TypeError):
                continue
            if not self._resumed:
                note(f"Going on from the results of an interrupted run on {self._device.backend}.")
            self._resumed = True
            yield index, outputs


def _forget(files: set[Path]) -> None:
    for file in files:
        with suppress(OSError):
            file.unlink()
    for folder in {file.parent for file in files}:
        with suppress(OSError):
            folder.rmdir()
