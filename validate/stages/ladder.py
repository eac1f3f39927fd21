"""Open a bundle's rungs by name."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np

from sparkport.export.floats import export_bundle
from sparkport.export.weights import CheckpointWeights
from sparkport.models.carry import Carry
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.signature import kv_owner
from sparkport.runtime.engine.carried import Carried
from sparkport.runtime.engine.teacher_forcing import Schedule
from sparkport.validate.source import LazySource
from sparkport.validate.stages.cutting import LayerGraphs
from sparkport.validate.stages.graph_rung import GraphRung
from sparkport.validate.stages.rungs import REFERENCES, ReferenceRung, Rung


class Ladder(ExitStack):
    """The source is opened only by a rung that needs it. Leaving the `with` block closes every rung."""

    def __init__(
        self,
        bundle: Bundle,
        tokens: Sequence[int],
        schedule: Schedule,
        open_backend: Callable[[str], Backend],
        source: LazySource,
    ) -> None:
        super().__init__()
        self._layers = LayerGraphs(bundle)
        self._graph_rungs: dict[str, GraphRung] = {}
        self.bundle, self.tokens, self._schedule = bundle, tokens, schedule
        self._open_backend, self._source = open_backend, source

    def rung(self, name: str) -> Rung:
        if name in REFERENCES:
            return ReferenceRung(self._source.reference, self.tokens, bf16=name == "bf16")
        return self.graph_rung(name)

    def graph_rung(self, name: str) -> GraphRung:
        if name == "float" and name not in self._graph_rungs:
            self._graph_rungs[name] = self._float_rung()
        elif name not in self._graph_rungs:
            backend = self.enter_context(self._open_backend(name))
            self._graph_rungs[name] = GraphRung(self._layers, backend, self.tokens, self._schedule, self._carried())
        return self._graph_rungs[name]

    def entry(self, rung: Rung) -> Array:
        """The input of the bundle's first layer. A bundle of some layers has it from the source."""
        return rung.embed() if self.bundle.manifest.whole else self._below[rung.origin :]

    def _float_rung(self) -> GraphRung:
        settings = self.bundle.settings.replace(
            recipe="fp32", kv_bits=None, soc=None, methods=(), pad_rows=False, centre_keys=False
        )
        scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="sparkport-")))
        floats = export_bundle(CheckpointWeights(self._source.checkpoint, settings), settings, scratch / "bundle")
        rung = GraphRung(
            LayerGraphs(floats), self.enter_context(CpuBackend()), self.tokens, self._schedule, self._carried()
        )
        rung.device = rung.device.replace(backend="float")
        return rung

    def _carried(self) -> Carried:
        """A bundle of some layers has from the source what the others would hand it."""
        spec, layers, carried = self.bundle.spec, self.bundle.settings.layer_range, Carried()
        if self.bundle.manifest.whole:
            return carried.put_tokens(self.bundle, 0, self.tokens)
        if spec.side:
            carried.put_sides(0, self._source.reference.side_inputs(self.tokens))
        for owner in {owner for layer in layers if (owner := kv_owner(spec, layer)) not in layers}:
            reference, carry = self._source.reference, [Carry(self.tokens)]
            [lent] = reference.layer(owner, reference.hidden([self.tokens], owner, carry), carry)
            carried.put(f"layer{owner}.k_cache", 0, lent.keys)
            carried.put(f"layer{owner}.v_cache", 0, lent.values)
        return carried

    @cached_property
    def _below(self) -> Array:
        if start := self.bundle.settings.layers[0]:
            return self._source.reference.hidden([self.tokens], start)[0]
        return self._source.checkpoint.embed(self.tokens) * np.float32(self.bundle.spec.embedding_scale)
