"""The runtime's own work for a greedy token, outside the graphs, as the cache fills.

Each graph runs once for real; after that its outputs are handed back at once, which leaves the host's work alone.
"""

import argparse
import time
from collections.abc import Sequence

import numpy as np

from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.generate.model import Model


class Replaying(CpuBackend):
    def __init__(self) -> None:
        super().__init__()
        self._outputs: dict[str | None, list[Tensors]] = {}

    def run(self, graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
        if graph.key not in self._outputs:
            self._outputs[graph.key] = super().run(graph, batch)
            self.release(graph)
        return self._outputs[graph.key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    model = Model(Bundle(parser.parse_args().bundle), Replaying())
    times = [time.perf_counter() for _ in model.generate_tokens([5], speculate=False)]
    quarters = np.array_split(np.diff(times) * 1000, 4)
    print("median ms a token, by quarter of the context:", *(f"{np.median(part):.3f}" for part in quarters))


if __name__ == "__main__":
    main()
