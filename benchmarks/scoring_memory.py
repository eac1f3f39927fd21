"""Peak memory of `eval` and `verify` on a two-layer toy with Spark's vocabulary, where logits are all that is large."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.measure import sparkport
from tests.tiny import write_checkpoint

_TOY = {"vocab_size": 131072, "num_hidden_layers": 2, "max_position_embeddings": 65536, "sliding_window": 512}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="At least 21,000 characters.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["SPARKPORT_CACHE"] = str(scratch / "cache")
        model = write_checkpoint(scratch / "toy", layer_types=["sliding_attention", "full_attention"], **_TOY)
        sparkport("build", "--model", model, "--out", scratch / "bundle", "--context", 8192, "--quick", "--draft", 0)
        for windows, tokens in ((8, 256), (80, 256), (1, 8192)):
            flags = "--text", options.text, "--windows", windows, "--window-tokens", tokens
            run = sparkport("eval", scratch / "bundle", *flags)
            print(f"eval {run.result['windows']} x {tokens}: {run}, KL {run.result['kl']:.5f}", flush=True)
        run = sparkport("verify", "--model", model, "--context", 32768, "--out", scratch / "parity.json")
        print(f"verify --context 32768: {run}, {run.result['logits_snr_db']:.0f} dB")


if __name__ == "__main__":
    main()
