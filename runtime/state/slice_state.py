"""All that one sequence keeps on one slice."""

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.state.extra_inputs import ExtraInputs
from sparkport.runtime.state.kv import Allocate, new_state


class SliceState:
    """`caches` has each layer's state by its stage. The slices of one sequence share their `extras`."""

    def __init__(
        self, bundle: Bundle, part: Slice, extras: ExtraInputs | None = None, allocate: Allocate = np.empty
    ) -> None:
        self.bundle, self.part, self.extras = bundle, part, extras or ExtraInputs()
        self.caches = {
            port.stage: new_state(port, bundle.encoding(part, port.stage), bundle.geometry, allocate)
            for port in bundle.signature(part).ports("cache")
        }

    def load(self, entries: Tensors) -> "SliceState":
        """Take this slice's among `entries`: by stage, [heads, positions from 0, size] in the checkpoint's basis."""
        for stage in entries.keys() & self.caches.keys():
            codes = self.bundle.to_graph(self.part, stage, entries[stage][None])
            self.caches[stage].rewind(codes, codes.shape[2])
        return self
