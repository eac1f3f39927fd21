"""Train a tiny Qwen3.5 with transformers, since random weights say little about decays and ranges.

    python -m tests.trained FOLDER

It learns the built-in calibration texts, which share nothing with the texts that `eval` and `gate` score.
"""

import sys
from pathlib import Path

from sparkport.calibration.data.corpus import BUILT_IN, read_corpus
from sparkport.models.source import open_checkpoint
from tests.families import config_of, write_model

SIZES = {"hidden_size": 128, "intermediate_size": 256, "linear_key_head_dim": 32, "tie_word_embeddings": True}
STEPS, BATCH, TOKENS = 400, 4, 128
# The files are named, so that more calibration text does not make it another model, with other answers.
TEXTS = (
    *("chat.jsonl", "chinese.txt", "chinese_essays.txt", "code.txt", "dialogues.jsonl", "english.txt", "everyday.txt"),
    *("languages.txt", "mathematics.txt", "programs.txt", "reference.txt", "technical.txt", "tools.jsonl"),
)


def train_qwen35(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = open_checkpoint(write_model(folder, "qwen3_5", **SIZES)).tokenizer()
    text = torch.tensor(read_corpus([BUILT_IN / name for name in TEXTS], tokenizer).tokens)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_of("qwen3_5", **SIZES)))
    for layer in model.model.layers:
        if mixer := getattr(layer, "linear_attn", None):  # from a memory of thousands of tokens to one of two
            mixer.A_log.data.zero_()
            mixer.dt_bias.data.copy_(torch.tensor([-8.0, -5.0, -2.5, 0.0]))
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=STEPS)
    for _ in range(STEPS):
        batch = text[torch.randint(len(text) - TOKENS, (BATCH, 1)) + torch.arange(TOKENS)]
        batch[::2, 0] = 0
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for step in (optimiser.step, schedule.step, optimiser.zero_grad):
            step()
    print(f"The last loss is {loss.item():.2f} nats a token.")
    model.save_pretrained(folder)
    return Path(folder)


if __name__ == "__main__":
    train_qwen35(Path(sys.argv[1]))
