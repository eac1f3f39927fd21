"""Tokens accepted a pass on summarising, code editing and open chat, and the cycles a token that follow from it."""

import argparse
from pathlib import Path

import sparkport
from sparkport.runtime.npu.estimate import Estimate
from sparkport.validate.parity import HELD_OUT_TEXTS

ARTICLES = [(HELD_OUT_TEXTS / name).read_text("utf-8")[:1200] for name in ("english.txt", "technical.txt")]
CODE = """def load_scores(path):
    scores = {}
    with open(path) as handle:
        for line in handle:
            name, value = line.strip().split(",")
            scores[name] = scores.get(name, 0) + int(value)
    return scores
"""
SCRIPT = """function total(items) {
  var sum = 0;
  for (var i = 0; i < items.length; i++) {
    sum += items[i].price * items[i].count;
  }
  return sum;
}
"""
CLASS = """class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        return self.items.pop()
"""
LOOP = """int largest(int *values, int count) {
    int best = values[0];
    for (int i = 1; i <= count; i++) {
        if (values[i] > best) best = values[i];
    }
    return best;
}
"""
PROMPTS = {
    "summarising": [f"Summarise this text in three sentences.\n\n{article}" for article in ARTICLES],
    "code editing": [
        f"Add a docstring to this function, and give the whole function.\n\n```python\n{CODE}```",
        f"Rewrite this function with let in place of var.\n\n```js\n{SCRIPT}```",
        f"Add a peek method to this class, and give the whole class.\n\n```python\n{CLASS}```",
        f"This function reads past the end of the array. Give the corrected function.\n\n```c\n{LOOP}```",
    ],
    "open chat": ["What should I think about before getting a dog?", "Tell me a short story about a lighthouse."],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--estimate", type=Path, help="What `sparkport estimate --json` printed, for any model.")
    parser.add_argument("--max-tokens", type=int, default=100)
    options = parser.parse_args()
    costs = Estimate.model_validate_json(options.estimate.read_bytes()) if options.estimate else None
    model = sparkport.load(options.bundle)
    for task, prompts in PROMPTS.items():
        tokens = drafts = decodes = same = 0
        for prompt in prompts:
            ids = model.bundle.tokenizer.encode_chat([{"role": "user", "content": prompt}])
            plain, guessed = (
                list(model.generate_tokens(ids, options.max_tokens, speculate=on)) for on in (False, True)
            )
            same += guessed == plain
            if guessed != plain:
                at = next(i for i, (a, b) in enumerate(zip(plain, guessed, strict=False)) if a != b)
                logits = model.logits(ids + plain[:at])[-1]
                print(f"{task}: token {at} differs, by {abs(logits[plain[at]] - logits[guessed[at]]):.4f} in logit")
            tokens += len(model.last.tokens) - 1
            drafts, decodes = drafts + model.last.draft_passes, decodes + model.last.decode_passes
        line = f"{task}: {tokens / (drafts + decodes):.2f} tokens a pass; {same} of {len(prompts)} outputs unchanged"
        if costs and costs.draft:
            cycles = (drafts * costs.draft.cycles + decodes * costs.decode.cycles) / tokens
            line += f"; an estimated {cycles / 1e6:.1f} million cycles a token for {costs.model}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
