"""Build and evaluate a recipe, then again with each method switched off. Prints a Markdown table.

Further flags go to `sparkport build`.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measure import SMOL, sparkport


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--eval-text", required=True)
    parser.add_argument("--windows", default=8)
    parser.add_argument("--ablate", nargs="*", help="The methods to switch off in turn; by default all that are on.")
    options, flags = parser.parse_known_args()

    def row(name: str, *more: str) -> list[str]:
        with tempfile.TemporaryDirectory() as scratch:
            bundle = Path(scratch, "bundle")
            built = sparkport("build", "--model", options.model, "--out", bundle, *flags, *more)
            scored = sparkport("eval", bundle, "--text", options.eval_text, "--windows", options.windows).result
        figures = "{kl:.5f} ± {kl_stderr:.5f} | {top1:.1%} | {ppl_ratio:.4f}".format(**scored)
        print(f"| {name} | {figures} | {built.result['bits_per_weight']:.2f} | {built} |", flush=True)
        return built.result["methods"]

    print("| | KL | top-1 | perplexity ratio | bits | build |\n|---|---|---|---|---|---|")
    methods = row("all methods")
    for method in methods if options.ablate is None else options.ablate:
        row(f"without `{method}`", "--without", method)


if __name__ == "__main__":
    main()
