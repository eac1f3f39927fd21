"""KL from plain transformers on short raw prompts with no BOS, and on chats: the worst prompt and the mean."""

import argparse
import json

import numpy as np
import torch
import transformers

import sparkport
from benchmarks.measure import SMOL
from sparkport.runtime.backends import open_backend
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.runtime.files import PACKAGE

TEXTS = PACKAGE / "validate" / "texts"
PROMPTS, TOKENS = 50, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--model", default=SMOL)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = tokenizer.encode(
        "".join((TEXTS / name).read_text("utf-8") for name in ("english.txt", "technical.txt", "code.txt"))
    )
    starts = np.linspace(0, len(text) - TOKENS, PROMPTS).astype(int)
    chats = [json.loads(line)["messages"] for line in (TEXTS / "chat.jsonl").read_text("utf-8").splitlines()[:4]]
    kinds = {
        "raw prompts": [text[start : start + TOKENS] for start in starts],
        "a huge second token": [[tokenizer.bos_token_id, *tokenizer.encode(" Mayor of the town said that it was")]],
        "chats": [tokenizer.apply_chat_template(chat, return_dict=False)[:128] for chat in chats],
    }
    bundle = sparkport.load(options.bundle).bundle
    for kind, prompts in kinds.items():
        kls = []
        for prompt, logits in zip(prompts, forced_logits(bundle, open_backend("cpu"), prompts), strict=True):
            with torch.no_grad():
                expected = theirs(torch.tensor([prompt])).logits[0].log_softmax(-1)
            kls.append(float((expected.exp() * (expected - torch.tensor(logits).log_softmax(-1))).sum(-1).mean()))
        print(f"{kind}: {len(kls)}, mean KL {np.mean(kls):.5f}, the worst {max(kls):.5f}", flush=True)


if __name__ == "__main__":
    main()
