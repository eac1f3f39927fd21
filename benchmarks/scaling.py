"""Time and memory of calibration with ten times the text and ten times the context, and of `eval` beside fp32."""

import argparse
import tempfile
import time
from pathlib import Path

from sparkport.process import tune_process

from benchmarks.measure import SMOL, sparkport
from sparkport.models.checkpoint import Source
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.evaluate import reference_logits, score_windows
from sparkport.validate.held_out import hold_out
from sparkport.validate.source import source_for


def eval_beside_fp32(bundle: Bundle, text: Path, windows: int) -> None:
    source = source_for(bundle, Source())
    saved, reference = reference_logits(bundle, source, hold_out(bundle, [text], windows)), source.reference
    started = time.perf_counter()
    for window in saved.windows:
        reference.logits(window.tolist())
    middle = time.perf_counter()
    score_windows(bundle, CpuBackend(), saved)
    fp32, ours = middle - started, time.perf_counter() - middle
    print(f"eval on cpu {ours:.1f} s, the fp32 forward pass {fp32:.1f} s: {ours / fp32:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--text", type=Path, required=True, help="At least 21,000 tokens.")
    parser.add_argument("--bundle", help="A whole bundle, to time `eval` on.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for tokens, context in ((2048, 1024), (20480, 1024), (2048, 10240)):
            flags = "--layers", "0:2", "--calibration-tokens", tokens, "--context", context, "--text", options.text
            built = sparkport("build", "--model", options.model, "--out", Path(scratch, "bundle"), *flags)
            print(f"build, {tokens} tokens, context {context}: {built}", flush=True)
    if options.bundle:
        tune_process()
        eval_beside_fp32(Bundle(options.bundle), options.text, windows=8)


if __name__ == "__main__":
    main()
