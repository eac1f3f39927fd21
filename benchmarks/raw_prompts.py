"""KL from plain transformers on short raw prompts, with and without a BOS, and on chats: the mean and the worst.

Give a bundle, which runs on `cpu`, or a package for the CPU, which runs in stock onnxruntime-genai.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.measure import SMOL
from sparkport.runtime.backends import open_backend
from sparkport.runtime.bundle.bundle import Bundle, is_bundle
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.runtime.files import PACKAGE

TEXTS = PACKAGE / "validate" / "texts"
PROMPTS, TOKENS = 50, 16


def in_genai(folder: Path, prompts: list[list[int]]) -> Iterator[np.ndarray]:
    """Yield each prompt's logits at every position, by making genai choose the prompt's next token."""
    import onnxruntime_genai as og

    model = og.Model(str(folder))
    for prompt in prompts:
        generator = og.Generator(model, og.GeneratorParams(model))
        generator.append_tokens(prompt[:1])
        rows = [generator.get_logits().ravel()]
        for token in prompt[1:]:
            generator.set_logits(np.eye(1, rows[0].size, token, np.float32)[None])
            generator.generate_next_token()
            rows.append(generator.get_logits().ravel())
        yield np.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=SMOL)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = tokenizer.encode(
        "".join((TEXTS / name).read_text("utf-8") for name in ("english.txt", "technical.txt", "code.txt"))
    )
    raw = [text[start : start + TOKENS] for start in np.linspace(0, len(text) - TOKENS, PROMPTS).astype(int)]
    kinds = {"raw prompts": raw, "after a BOS": [[tokenizer.bos_token_id, *prompt[:-1]] for prompt in raw]}
    if bundle := Bundle(options.folder) if is_bundle(options.folder) else None:  # genai would end at a chat's stop
        chats = [json.loads(line)["messages"] for line in (TEXTS / "chat.jsonl").read_text("utf-8").splitlines()]
        kinds["chats"] = [tokenizer.apply_chat_template(chat, return_dict=False)[:256] for chat in chats]
    for kind, prompts in kinds.items():
        kls = []
        found = forced_logits(bundle, open_backend("cpu"), prompts) if bundle else in_genai(options.folder, prompts)
        for prompt, logits in zip(prompts, found, strict=True):
            with torch.no_grad():
                expected = theirs(torch.tensor([prompt])).logits[0].log_softmax(-1)
            kls.append(float((expected.exp() * (expected - torch.tensor(logits).log_softmax(-1))).sum(-1).mean()))
        print(f"{kind}: {len(kls)}, mean KL {np.mean(kls):.5f}, the worst {max(kls):.5f}", flush=True)


if __name__ == "__main__":
    main()
