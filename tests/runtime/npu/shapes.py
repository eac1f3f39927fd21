"""Seeded draws of tiny models and settings, to find the shapes that QNN gets wrong without an error."""

import random
from contextlib import nullcontext
from unittest.mock import patch

from sparkport import api
from sparkport.calibration.qdq import ranges
from sparkport.runtime.backends.choice import backend_for
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.npu.chips import CHIPS
from sparkport.validate.gate.emulation import emulate, every_graph, record_runs
from sparkport.validate.held_out import long_chat
from tests.families import write_model
from tests.tiny import write_checkpoint

_OURS = ["spark", "llama", "qwen2", "qwen3"]
_THEIRS = ["mistral", "smollm3", "phi4", "granitemoe", "qwen3_moe", "gemma3", "gemma4", "gemma4_e2b", "gemma4_moe"]
_SLIDING, _FULL = "sliding_attention", "full_attention"


def heat(model):
    """Give one head larger scores. `compare` then has each head's range kept apart, as for Granite's first layer."""
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight[: attention.head_dim] *= 4


def draw(seed):
    """Return a family, its config's keys, the build's keywords and a chip."""
    rng = random.Random(seed)
    family = rng.choice(_OURS + _THEIRS)
    chip = rng.choice([chip for chip in CHIPS if chip.fp16 or "moe" not in family])
    kv_heads, size = rng.choice([1, 1, 2, 2, 3, 4, 8]), rng.choice([16, 32, 32, 48, 64, 64, 80, 96, 128, 256])
    heads = kv_heads * rng.choice([group for group in (1, 2, 3, 4, 7, 8) if group * kv_heads * size <= 2048][:6])
    config = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size, "num_hidden_layers": 1}
    if family in ("spark", "gemma3", "mistral"):
        config["sliding_window"] = rng.choice([8, 17, 32, 65, 128])
    if family in ("spark", "gemma3"):
        config["layer_types"] = [rng.choice([_SLIDING, _FULL])]
    if family.startswith("gemma4"):
        config |= {"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL], "global_head_dim": size}
    if family == "gemma4_e2b":
        config |= {"layer_types": [_FULL, _FULL], "num_kv_shared_layers": 1}
    if family == "phi4":  # its rotary factors are for heads of 16
        config |= {"head_dim": 16, "hidden_size": 16 * heads}
    if family == "granitemoe":
        config |= {"head_dim": min(size, 32), "hidden_size": min(size, 32) * heads}
    if family == "gemma3":
        config["hidden_size"] = 64 if 64 % heads == 0 else 16 * heads
    if family == "qwen3_moe":
        config["mlp_only_layers"] = []

    four_bits = ["w4a16-fast", "w4a16"] if chip.block_weights else ["w8a16"]
    recipes = ["w8a16", "w8a16", *four_bits, *["fp16"] * chip.fp16]
    chunk = rng.choice([4, 8, 12, 16, 20, 24, 31, 32, 40, 64])
    contexts = [40, 64, 96, 100, 128, 192, 256, *([512, 1088] * (heads * size <= 256 and family != "phi4"))]
    build = {
        "recipe": rng.choice(recipes),
        "chunk": chunk,
        "draft": rng.choice([tokens for tokens in (2, 3, 5, 6, 8, 9, 12, 16, 24, 32) if tokens < chunk]),
        "context": rng.choice([context for context in contexts if context > chunk]),
        "cache_layout": rng.choice(["ring", "roll"]),
    }
    if build["recipe"] != "fp16":
        build |= {
            "kv_bits": rng.choice([8, 16, 16]) if chip.wide_cache else 8,
            "quick": True,
            "calibration_tokens": 256,
        }
        build["with_"] = ["balance_keys"] * (rng.random() < 0.25)
        if family in ("mistral", "smollm3") and heads > 1:
            config["edit"] = rng.choice([None, heat, heat])
    return family, config, build, chip


def draw_hybrid(seed):
    """Return the same as `draw`, for one layer with a recurrent state."""
    rng = random.Random(seed)
    key_heads, sizes = rng.choice([1, 2, 3, 4, 8, 16]), [16, 32, 64, 128]
    family, config = (
        "qwen3_5",
        {
            "layer_types": ["linear_attention"],
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": key_heads * rng.choice([1, 1, 2, 3][: 3 if key_heads > 8 else 4]),
            "linear_key_head_dim": rng.choice(sizes),
            "linear_value_head_dim": rng.choice(sizes),
        },
    )
    if seed % 4 == 3:
        family, config = "lfm2", {"layer_types": ["conv"], "conv_L_cache": rng.choice([3, 4])}
    chunk = rng.choice([8, 12, 16, 24, 31, 32, 40, 64, 72])
    build = {
        "recipe": rng.choice(["w8a16", "w8a16", "w4a16", "fp16"]),
        "chunk": chunk,
        "draft": rng.choice([tokens for tokens in (2, 3, 5, 8, 16, 32) if tokens < chunk]),
        "context": 128,
    }
    if build["recipe"] != "fp16":
        build |= {"quick": True, "calibration_tokens": 256}
    chip = rng.choice([chip for chip in CHIPS if chip.fp16 and chip.wide_cache and chip.block_weights])
    return family, config | {"num_hidden_layers": 1}, build, chip


def compare(folder, family, config, build, chip):
    """Build the model, and run each of its graphs on the emulator beside the CPU."""
    source = (write_checkpoint if family in _OURS else write_model)(folder / "model", family, **config)
    with patch.multiple(ranges, _COARSE_SCORES=0, _FINE_SCORES=16) if config.get("edit") else nullcontext():
        bundle = Bundle(api.build(model=source, out=folder / "bundle", **build).bundle)
    with backend_for(bundle, "qnn", chip.key) as npu:
        return list(emulate(bundle, npu, record_runs(bundle, long_chat(bundle), every_graph(bundle))))
