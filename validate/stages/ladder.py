"""Open a bundle's rungs by name."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np

from sparkport.export.floats import export_bundle
from sparkport.export.weights import CheckpointWeights
from sparkport.models.aux_inputs import AuxInputs
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.signature import cache_stages, kv_owner
from sparkport.runtime.engine.teacher_forcing import Schedule
from sparkport.runtime.state.extra_inputs import ExtraInputs
from sparkport.validate.source import LazySource
from sparkport.validate.stages.cutting import LayerGraphs
from sparkport.validate.stages.graph_rung import GraphRung
from sparkport.validate.stages.rungs import REFERENCES, ReferenceRung, Rung


class Ladder(ExitStack):
    """The rungs of one bundle.

    The source is opened only if a rung needs it, and leaving the `with` block closes all.
    """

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
            self._graph_rungs[name] = GraphRung(self._layers, backend, self.tokens, self._schedule, self._extras())
        return self._graph_rungs[name]

    def entry(self, rung: Rung) -> Array:
        """Return the input of the bundle's first layer. A bundle of only some layers gets it from the source."""
        return rung.embed() if self.bundle.manifest.whole else self._below[rung.origin :]

    def _float_rung(self) -> GraphRung:
        settings = self.bundle.settings.replace(
            recipe="fp32", kv_bits=None, soc=None, methods=(), pad_rows=False, centre_keys=False
        )
        scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="sparkport-")))
        floats = export_bundle(CheckpointWeights(self._source.checkpoint, settings), settings, scratch / "bundle")
        rung = GraphRung(
            LayerGraphs(floats), self.enter_context(CpuBackend()), self.tokens, self._schedule, self._extras()
        )
        rung.device = rung.device.replace(backend="float")
        return rung

    def _extras(self) -> ExtraInputs:
        """Return the side inputs and shared K and V. A bundle of only some layers gets them from the source."""
        spec, layers, extras = self.bundle.spec, self.bundle.settings.layer_range, ExtraInputs()
        if self.bundle.manifest.whole:
            return extras.put_tokens(self.bundle, 0, self.tokens)
        if spec.side:
            extras.put_sides(0, self._source.reference.side_inputs(self.tokens))
        for owner in {owner for layer in layers if (owner := kv_owner(spec, layer)) not in layers}:
            reference, aux = self._source.reference, [AuxInputs(self.tokens)]
            [shared] = reference.layer(owner, reference.hidden([self.tokens], owner, aux), aux)
            for stage, entries in zip(cache_stages(spec, owner), (shared.keys, shared.values), strict=True):
                extras.put(stage, 0, entries)
        return extras

    @cached_property
    def _below(self) -> Array:
        if start := self.bundle.settings.layers[0]:
            return self._source.reference.hidden([self.tokens], start)[0]
        return self._source.checkpoint.embed(self.tokens) * np.float32(self.bundle.spec.embedding_scale)
