"""A back end that takes a context binary and a batch of inputs as one job."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from sparkport.runtime.backends.base import Backend, Device, EngineLike, Timing
from sparkport.runtime.backends.common.binary import ContextBinary, context_binary
from sparkport.runtime.backends.common.resume import KeptResults
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.npu.chips import Chip


class BatchBackend(Backend):
    interactive = False
    job_bytes: int
    """The most bytes that a job's inputs, or its outputs, may hold."""
    loads_shared = False
    """Whether the back end can load a binary of several graphs, and so run the one that ships."""

    def __init__(self, device: Device, chip: Chip, details: Mapping[str, str]) -> None:
        self.device, self._chip, self.details = device, chip, details
        self._kept = KeptResults(self)
        self._shipped: set[Graph] = set()

    @abstractmethod
    def _run_job(self, binary: ContextBinary, batch: Sequence[Tensors]) -> list[Tensors]:
        """Run one job. Inputs are keyed by alias, in the binary's order, and outputs by name."""

    @abstractmethod
    def _time_job(self, binary: ContextBinary, feeds: Tensors, runs: int, ops: bool) -> Timing: ...

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        return self._kept.run(graph, batch, partial(self._run_jobs, graph))

    def timing(self, graph: Graph, feeds: Tensors, runs: int, ops: bool = False, caches: Sequence[str] = ()) -> Timing:
        binary = self._binary(graph)
        return self._time_job(binary, _bind(binary, feeds), runs, ops).replace(shared=binary.count > 1)

    def engine(self, bundle: Bundle) -> EngineLike:
        raise SparkportError(
            f"{self.device.backend} loads a graph anew for every batch, so it cannot generate or go token by token. "
            "Do that on cpu, qnn or ssh://, and check this device with `sparkport verify`, `eval` or `gate`."
        )

    def ran_shipped(self, graph: Graph) -> bool:
        return graph in self._shipped

    def release(self, graph: Graph) -> None:
        """Do nothing, since no graph stays loaded between jobs."""

    def close(self) -> None:
        self._kept.close()

    def _binary(self, graph: Graph) -> ContextBinary:
        return context_binary(graph, self._chip, str(self.device.qnn_version), self.loads_shared)

    def _run_jobs(self, graph: Graph, batch: Sequence[Tensors]) -> Iterator[Tensors]:
        binary = self._binary(graph)
        bound = [_bind(binary, feeds) for feeds in batch]
        each = max(sum(slot.nbytes for slot in slots) for slots in (binary.inputs, binary.outputs))
        if not (count := self.job_bytes // each):
            raise BackendError(
                f"One run of {binary.label} moves {each:,} bytes, and a job on {self.device.backend} may hold "
                f"{self.job_bytes:,}. Build with a shorter --context or --chunk."
            )
        for at in range(0, len(bound), count):
            results = self._run_job(binary, bound[at : at + count])
            if any(binary.file == shipped.binary for shipped in graph.binaries):
                self._shipped.add(graph)
            yield from results


def _bind(binary: ContextBinary, feeds: Tensors) -> Tensors:
    """Key the inputs by alias and check their types, since raw files have no header to show a wrong one."""
    for slot in binary.inputs:
        if slot.name not in feeds or (feeds[slot.name].dtype, feeds[slot.name].shape) != (slot.dtype, slot.shape):
            raise BackendError(f"{binary.label} needs the input {slot.name} as {slot.dtype} {list(slot.shape)}.")
    return {slot.alias: feeds[slot.name] for slot in binary.inputs}
