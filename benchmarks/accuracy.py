"""Build and evaluate a recipe, then again with each method switched off. Prints a Markdown table.

Each row's difference from the first is paired, window by window, on each text and on all together. Further
flags go to `sparkport build`.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import SMOL, sparkport
from sparkport.validate.compare.paired import paired


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--eval-text", required=True, nargs="+")
    parser.add_argument("--windows", default=64)
    parser.add_argument("--window-tokens", default=256)
    parser.add_argument("--ablate", nargs="*", help="The methods to switch off in turn; by default all that are on.")
    parser.add_argument("--beside", help="A bundle for one more row, such as one that an earlier release built.")
    options, flags = parser.parse_known_args()
    scratch, first = tempfile.TemporaryDirectory(), dict[str, list[float]]()

    def show(name: str, text: str, windows: list[float], rest: str) -> None:
        change = paired(windows, first.setdefault(text, windows))
        kl = f"{np.mean(windows):.5f} | {change.kl:+.5f} ± {change.stderr:.5f}"
        print(f"| {name} | {text} | {kl} | {rest} |", flush=True)

    def score(name: str, bundle: object, made: str = "") -> None:
        pooled = []
        for number, text in enumerate(options.eval_text):
            saved = Path(scratch.name, f"{number}.reference")
            afresh = "--text", text, "--windows", options.windows, "--window-tokens", options.window_tokens
            source = ("--reference", saved) if saved.exists() else (*afresh, "--save-reference", saved)
            scored = sparkport("eval", bundle, *source).result
            show(name, text, scored["window_kl"], f"{scored['top1']:.1%} | {scored['ppl_ratio']:.4f} | {made}")
            pooled += scored["window_kl"]
        if len(options.eval_text) > 1:
            show(name, "all", pooled, "| |")

    def row(name: str, *more: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            built = sparkport("build", "--model", options.model, "--out", Path(folder, "bundle"), *flags, *more)
            score(name, built.result["bundle"], f"{built.result['bits_per_weight']:.2f} bits, {built}")
        return built.result

    print("| | text | KL | difference | top-1 | perplexity ratio | build |\n|---|---|---|---|---|---|---|")
    methods = row("all methods")["methods"]
    if options.beside:
        score(options.beside, options.beside)
    for method in methods if options.ablate is None else options.ablate:
        row(f"without `{method}`", "--without", method)


if __name__ == "__main__":
    main()
