"""Tokens accepted a pass, with a bundle's drafter replayed over transformers' greedy answers to the open questions.

It runs no graph, so it suits a model that is too slow for `benchmarks.speculation` on a CPU.
"""

import argparse
from collections.abc import Sequence

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speculation import QUESTIONS
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.generate.draft_table import DraftTable
from sparkport.runtime.generate.drafting import Drafter


def passes(drafter: Drafter, size: int, answer: Sequence[int], logits: Sequence[Array]) -> int:
    """Count the passes that an answer takes. Its first token comes from the prompt's pass, and is not counted."""
    count, row, children = 0, None, dict[tuple[int, int], int]()
    for at, token in enumerate(answer[:-1]):
        drafter.add(token, logits[at])
        if row is None:
            tree, count, row = drafter.draft(size), count + 1, 0
            children = {edge: child for child, edge in enumerate(zip(tree.parents, tree.tokens, strict=True))}
        row = children.get((row, answer[at + 1]))
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--max-tokens", type=int, default=100)
    options = parser.parse_args()
    bundle = Bundle(options.bundle)
    source, table = bundle.manifest.source.model, DraftTable.of(bundle)
    prompts = [bundle.tokenizer.encode_chat([{"role": "user", "content": question}]) for question in QUESTIONS]
    batch = AutoTokenizer.from_pretrained(source, padding_side="left").pad({"input_ids": prompts}, return_tensors="pt")
    made = AutoModelForCausalLM.from_pretrained(source, dtype="float32").generate(
        **batch, max_new_tokens=options.max_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tokens = count = 0
    for i, prompt in enumerate(prompts):
        answer = made.sequences[i, -len(made.logits) :].tolist()
        end = next((at for at, token in enumerate(answer) if token in bundle.manifest.chat.stop), len(answer) - 1)
        logits = [step[i].numpy() for step in made.logits]
        tokens += end
        count += passes(Drafter(table, prompt), bundle.settings.draft, answer[: end + 1], logits)
    print(f"open chat: {tokens / count:.2f} tokens a pass over {len(prompts)} prompts, {tokens} tokens")


if __name__ == "__main__":
    main()
