"""Open a bundle's rungs by name."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from export.floats import export_bundle
from export.weights import CheckpointWeights
from models.checkpoint import Checkpoint
from models.reference import Reference
from runtime.backends.base import Backend
from runtime.backends.cpu.backend import CpuBackend
from runtime.bundle import Bundle
from runtime.encoding import Array
from validate.stages.cutting import LayerGraphs
from validate.stages.graph_rung import GraphRung
from validate.stages.prompt import Schedule
from validate.stages.rungs import REFERENCES, ReferenceRung, Rung


class Ladder(ExitStack):
    """The source is opened only by a rung that needs it. Leaving the `with` block closes every rung."""

    def __init__(
        self,
        bundle: Bundle,
        tokens: Sequence[int],
        schedule: Schedule,
        open_backend: Callable[[str], Backend],
        open_source: Callable[[], Checkpoint],
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        self._layers = LayerGraphs(bundle)
        self._graph_rungs: dict[str, GraphRung] = {}
        self.bundle, self.tokens, self._schedule = bundle, tokens, schedule
        self._open_backend, self._open_source, self._trust = open_backend, open_source, trust_remote_code

    def rung(self, name: str) -> Rung:
        if name in REFERENCES:
            return ReferenceRung(self._reference, self.tokens, bf16=name == "bf16")
        return self.graph_rung(name)

    def graph_rung(self, name: str) -> GraphRung:
        if name not in self._graph_rungs:
            self._graph_rungs[name] = self._float_rung() if name == "float" else self._backend_rung(name)
        return self._graph_rungs[name]

    def entry(self, rung: Rung) -> Array:
        """The input of the bundle's first layer. A bundle of some layers has it from the source."""
        return rung.embed() if self.bundle.manifest.whole else self._below[rung.origin :]

    def _backend_rung(self, name: str) -> GraphRung:
        return GraphRung(self._layers, self.enter_context(self._open_backend(name)), self.tokens, self._schedule)

    def _float_rung(self) -> GraphRung:
        settings = self.bundle.settings.replace(recipe="fp32", kv_bits=None, soc=None, methods=())
        scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="sparkport-")))
        floats = export_bundle(CheckpointWeights(self._source, settings), settings, scratch / "bundle")
        rung = GraphRung(LayerGraphs(floats), self.enter_context(CpuBackend()), self.tokens, self._schedule)
        rung.device = rung.device.replace(backend="float")
        return rung

    @cached_property
    def _below(self) -> Array:
        start = self.bundle.settings.layers[0]
        return self._reference.hidden([self.tokens], start)[0] if start else self._source.embed(self.tokens)

    @cached_property
    def _source(self) -> Checkpoint:
        return self._open_source()

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._source, self._trust)
