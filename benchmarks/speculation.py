"""Tokens accepted a pass on summarising, code editing and open chat, and the cycles a token that follow from it."""

import argparse
from pathlib import Path

from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.generate.model import Model
from sparkport.runtime.npu.estimate import Estimate
from sparkport.validate.held_out import HELD_OUT_TEXTS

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
# None of these is among the draft table's answers, or was used to set the drafter's constants.
QUESTIONS = [
    "What should I think about before getting a dog?",
    "Tell me a short story about a lighthouse.",
    "Why do aeroplanes stay in the air?",
    "What led to the French Revolution?",
    "How do I prepare for a job interview?",
    "What is a rainbow made of?",
    "Describe a day on a fishing boat.",
    "How does insurance work?",
    "What is the best way to learn Spanish?",
    "Why do cats purr?",
    "Explain what a compiler does.",
    "How do I fix a flat bicycle tyre?",
    "What was Leonardo da Vinci interested in?",
    "Is it better to work from home or in an office?",
    "What causes the tides?",
    "Give me some advice for my first camping trip.",
    "What is the offside rule in football?",
    "How is paper recycled?",
    "Write a thank-you note to a neighbour who fed my fish.",
    "What do Buddhists believe?",
    "How do muscles grow?",
    "Why are deserts cold at night?",
    "What makes a joke funny?",
    "How did the Inca build their roads?",
]
PROMPTS = {
    "summarising": [f"Summarise this text in three sentences.\n\n{article}" for article in ARTICLES],
    "code editing": [
        f"Add a docstring to this function, and give the whole function.\n\n```python\n{CODE}```",
        f"Rewrite this function with let in place of var.\n\n```js\n{SCRIPT}```",
        f"Add a peek method to this class, and give the whole class.\n\n```python\n{CLASS}```",
        f"This function reads past the end of the array. Give the corrected function.\n\n```c\n{LOOP}```",
    ],
    "open chat": QUESTIONS,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--estimate", type=Path, help="What `sparkport estimate --json` printed, for any model.")
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--plain", type=int, default=2, help="Repeat so many prompts a task without speculation.")
    options = parser.parse_args()
    costs = Estimate.model_validate_json(options.estimate.read_bytes()) if options.estimate else None
    bundle, backend = Bundle(options.bundle), CpuBackend()
    for task, prompts in PROMPTS.items():
        tokens = drafts = decodes = 0
        for number, prompt in enumerate(prompts):
            model = Model(bundle, backend)  # nothing but the loaded graphs is left from the last prompt
            ids = bundle.tokenizer.encode_chat([{"role": "user", "content": prompt}])
            guessed, report = list(model.generate_tokens(ids, options.max_tokens)), model.last
            tokens += len(guessed) - 1
            drafts, decodes = drafts + report.draft_passes, decodes + report.decode_passes
            if number < options.plain:
                print(f"  {report.decode_tokens_per_second:.1f} tokens/s on cpu; {_plain(model, ids, guessed)}")
        line = f"{task}: {tokens / (drafts + decodes):.2f} tokens a pass over {len(prompts)} prompts, {tokens} tokens"
        if costs and costs.draft:
            cycles = (drafts * costs.draft.cycles + decodes * costs.decode.cycles) / tokens
            line += f"; an estimated {cycles / 1e6:.1f} million cycles a token for {costs.model}"
        print(line, flush=True)


def _plain(model: Model, prompt: list[int], guessed: list[int]) -> str:
    plain = list(model.generate_tokens(prompt, len(guessed), speculate=False))
    line = f"without speculation {model.last.decode_tokens_per_second:.1f}, and "
    if plain == guessed:
        return line + "the same answer"
    at = next(i for i, (a, b) in enumerate(zip(plain, guessed, strict=False)) if a != b)
    logits = model.logits(prompt + plain[:at])[-1]
    return line + f"token {at} differs, by {abs(logits[plain[at]] - logits[guessed[at]]):.4f} in logit"


if __name__ == "__main__":
    main()
