"""A whole model's estimated cycles at each context, from a build of its first layers and its head.

The layers must hold each kind in the model's own proportion. Further flags go to `sparkport build`.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measure import sparkport
from sparkport import api
from sparkport.runtime.bundle.bundle import Bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True)
    parser.add_argument("--layers", type=int, default=4)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        bundle, quick = Path(scratch, "bundle"), ("--quick", "--calibration-tokens", 256)
        part = "--layers", f"0:{options.layers}", "--lm-head"
        sparkport("build", "--config", options.config, *part, *quick, "--out", bundle, *flags)
        estimate, times = api.estimate(bundle), Bundle(bundle).spec.layers / options.layers
    heads = {cost.role: cost.cycles for cost in estimate.graphs if cost.graph.startswith("head")}

    def whole(cycles: int | None, head: int = 0) -> float:
        return ((cycles or head) - head) * times / 1e6 + head / 1e6

    for cost in estimate.contexts:
        print(
            f"context {cost.context}, million cycles: "
            f"decode {whole(cost.decode_cycles_per_token, heads['decode']):.1f}, "
            f"a speculative pass {whole(cost.draft_cycles, heads.get('draft', 0)):.1f}, "
            f"prefill {whole(cost.prefill_cycles_per_token):.3f} a token"
        )


if __name__ == "__main__":
    main()
