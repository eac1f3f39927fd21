"""Stock genai, driven with nothing of sparkport's."""

import json

import numpy as np
import pytest

import sparkport

og = pytest.importorskip("onnxruntime_genai")


def new_generator(model):
    return og.Generator(model, og.GeneratorParams(model))


def two_turns(folder, first, second, steps):
    """The tokens of a greedy conversation, and genai's logits by position."""
    generator, tokens, logits, last = new_generator(og.Model(str(folder))), [], {}, []
    for prompt in (first, second):
        generator.append_tokens([*last, *prompt])
        tokens += prompt
        for _ in range(steps):
            logits[len(tokens) - 1] = generator.get_logits().ravel()
            generator.generate_next_token()
            tokens += (last := generator.get_next_tokens().tolist())
            if generator.is_done():
                break
    return tokens, logits


def bundle_two_turns(bundle, first, second, steps, backend="cpu"):
    with sparkport.load(bundle, backend) as model:
        tokens = [*first, *model.generate_tokens(first, steps), *second]
        return [*tokens, *model.generate_tokens(tokens, steps)]


def forced(folder, tokens, prompts):
    """The logits by position, with `prompts` (start, stop) appended and every other token decoded."""
    generator, logits, at = new_generator(og.Model(str(folder))), {}, 0
    while at < len(tokens):
        stop = dict(prompts).get(at)
        if stop:
            generator.append_tokens(tokens[at:stop])
        else:
            generator.set_logits(np.eye(1, logits[at - 1].size, tokens[at], np.float32)[None])
            generator.generate_next_token()
        at = stop or at + 1
        logits[at - 1] = generator.get_logits().ravel()
    return logits


def some_tokens(count, seed=0):
    """For the tiny models: their first token, and no other control token."""
    return [0, *np.random.default_rng(seed).integers(3, 290, count - 1).tolist()]


def record(folder):
    return json.loads((folder / "sparkport_package.json").read_text())
