"""The runtime's own work for a speculative pass: drafting, masks, choosing tokens and storing their entries.

The graphs' outputs are replayed, so the weights may be random. The tokens chosen are those of a held-out text, and
the table is a trained model's, so that the trees are real ones.
"""

import argparse
import time

import numpy as np

from benchmarks.host_overhead import Replaying
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.generate.draft_table import DraftTable
from sparkport.runtime.generate.model import Model
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.sampling import Sampler, Sampling
from sparkport.runtime.generate.task import Generation, Task
from sparkport.validate.held_out import HELD_OUT_TEXTS


class Reading(Sampler):
    def __init__(self, sampling: Sampling, text: list[int]) -> None:
        super().__init__(sampling)
        self._text = iter(text)

    def __call__(self, logits: Array) -> int:
        super().__call__(logits)
        return next(self._text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", help="It gives the shapes.")
    parser.add_argument("--table", required=True, help="A bundle with no larger a vocabulary gives table and tokens.")
    options = parser.parse_args()
    bundle, trained = Bundle(options.bundle), Bundle(options.table)
    text = trained.require_tokenizer().encode((HELD_OUT_TEXTS / "english.txt").read_text("utf-8"))
    decoder = Model(bundle, Replaying()).require_decoder()
    decoder.table = DraftTable.of(trained)
    context = min(len(text), bundle.settings.context)
    for name, sampling in {"greedy": Sampling(), "top-k 20": Sampling(temperature=1, top_k=20)}.items():
        report = Generation("cpu", 1)
        task = Task(text[:1], Options(), Reading(sampling, text[1:]), True, (), context, 0, report)
        clock = {}
        for _ in decoder.run(task):
            clock[report.draft_passes] = time.thread_time()
        times = np.diff(list(clock.values()))[1:] * 1000
        print(
            f"{name}: median {np.median(times):.2f} ms of CPU a pass, 90% within {np.quantile(times, 0.9):.2f}; "
            f"{report.draft_passes} passes of {bundle.settings.draft} at a vocabulary of {bundle.spec.vocab}"
        )


if __name__ == "__main__":
    main()
