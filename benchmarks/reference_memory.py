"""Time and peak memory of the reference on one layer of a config, with seeded weights."""

import argparse

from benchmarks.measure import python

_RUN = """
import sys
from sparkport.models.aux_inputs import AuxInputs
from sparkport.models.checkpoint import Source
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint

config, layer, tokens, stages = sys.argv[1], *map(int, sys.argv[2:])
reference = Reference(open_checkpoint(Source(config=config)))
carry = AuxInputs([position % 256 for position in range(tokens)])
x = reference.embed(carry.ids)
reference.stages(layer, x, carry) if stages else reference.layer(layer, [x], [carry])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True)
    parser.add_argument("--layer", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--stages", action="store_true", help="take every stage, and not just the output")
    arguments = parser.parse_args()
    print(python("-c", _RUN, arguments.config, arguments.layer, arguments.tokens, int(arguments.stages)))


if __name__ == "__main__":
    main()
