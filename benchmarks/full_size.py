"""Build and compile a model at full size with random weights, then run it on the emulator and on the CPU.

Further flags go to `sparkport build`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import python, sparkport
from sparkport.runtime.backends import open_backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.metrics import snr_db

PROMPT_TOKENS = 100


def run(folder: Path, backend: str, out: Path) -> None:
    """Run a prefill and two decode steps."""
    bundle = Bundle(folder)
    tokens = np.random.default_rng(0).integers(bundle.spec.vocab, size=PROMPT_TOKENS + 2).tolist()
    with open_backend(backend, bundle.settings.soc) as running:
        engine = running.engine(bundle)
        codes = [engine.forward(step) for step in (tokens[:-2], tokens[-2:-1], tokens[-1:])]
    np.save(out, bundle.to_checkpoint(bundle.manifest.slices[-1], "logits", np.concatenate(codes)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True)
    parser.add_argument("--soc", default="8elite")
    parser.add_argument("--build-only", action="store_true")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        print("build:", sparkport("build", "--config", options.config, "--out", bundle, *flags), flush=True)
        print("host:", python("-m", "benchmarks.host_overhead", bundle).output, end="", flush=True)
        if options.build_only:
            return
        compiled = sparkport("compile", bundle, "--soc", options.soc)
        size = sum(count for name, count in compiled.result["files"].items() if name.endswith("_qnn.bin"))
        print(f"compile: {compiled}; {size / 2**30:.2f} GiB of context binaries", flush=True)
        for backend in ("cpu", "qnn"):
            arguments = f"Path({json.dumps(str(bundle))}), {backend!r}, Path({json.dumps(scratch)}, {backend!r})"
            print(f"{backend}:", python("-c", f"from benchmarks.full_size import *; run({arguments})"), flush=True)
        cpu, qnn = (np.load(Path(scratch, f"{backend}.npy")) for backend in ("cpu", "qnn"))
        for step, a, b in zip(("prefill", "decode 1", "decode 2"), cpu, qnn, strict=True):
            print(f"{step}: qnn is {snr_db(a, b):.1f} dB from cpu; top tokens {a.argmax()} and {b.argmax()}")


if __name__ == "__main__":
    main()
