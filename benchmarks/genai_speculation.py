"""Tokens a pass that an app gets from a package in genai, beside our own drafter replayed over the same answers."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.speculation import PROMPTS
from benchmarks.speculation_replay import passes
from sparkport.clients.sparkport_client import Client
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.generate.draft_table import DraftTable
from sparkport.runtime.generate.drafting import Drafter
from sparkport.runtime.npu.estimate import Estimate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("package", help="Made from the bundle with --cpu.")
    parser.add_argument("--estimate", type=Path, help="What `sparkport estimate --json` printed, for any model.")
    parser.add_argument("--max-tokens", type=int, default=100)
    options = parser.parse_args()
    costs = Estimate.model_validate_json(options.estimate.read_bytes()) if options.estimate else None
    bundle, client = Bundle(options.bundle), Client(options.package)
    table = DraftTable.of(bundle)
    for task, questions in PROMPTS.items():
        tokens = theirs = ours = 0
        for question in questions:
            _, prompt = client.encode([{"role": "user", "content": question}], [], True)
            answer, logits = [], []
            for said in client.steps(prompt, options.max_tokens, temperature=0, logits=1):
                answer += said
                logits.append(client.generator.get_output("chosen_from"))
            tokens, theirs = tokens + len(answer) - 1, theirs + client.passes
            ours += passes(Drafter(table, prompt), bundle.settings.draft, answer, np.concatenate(logits))
        line = f"{task}, {tokens} tokens: {tokens / theirs:.2f} a pass in genai, {tokens / ours:.2f} in sparkport"
        if costs and costs.draft:
            line += f"; an estimated {theirs * costs.draft.cycles / tokens / 1e6:.1f} million cycles a token"
        print(line, flush=True)


if __name__ == "__main__":
    main()
