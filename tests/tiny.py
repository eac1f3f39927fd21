"""Tiny seeded checkpoints. Names and shapes are spelled out here, apart from the code that reads them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not (SHARED / "models").is_dir(), reason="../shared is absent")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

BOS, EOS, PAD = "<|begin|>", "<|end|>", "<|pad|>"
TAGS = ["<think>", "</think>", "<|system|>", "<|user|>", "<|assistant|>"]
WORDS = "th he in er an re on at en nd ti es or te of ed is it al ar st to nt ng se ha as ou io le ve co me de hi ri"
TEMPLATE = (
    "{{ bos_token }}<|system|>Help.{{ eos_token }}"
    "{% for turn in messages %}{{ bos_token }}<|{{ turn['role'] }}|>{{ turn['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}<|assistant|>"
    "{% if enable_thinking is false %}</think>{% else %}<think>{% endif %}{% endif %}"
)

_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 300,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_LLAMA = {"hidden_act": "silu", "rope_theta": 10000.0}
_FAMILIES = {
    "spark": {
        "model_type": "spark2_5",
        "architectures": ["Spark2_5ForCausalLM"],
        "hidden_act": "gelu",
        "attention_bias": False,
        "mlp_bias": False,
        "headwise_attn_output_gate": True,
        "gate_attn_act_mode": "sigmoid",
        "sliding_window": 8,
        "rope_parameters": {
            "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 5000000},
            "sliding_attention": {"partial_rotary_factor": 1.0, "rope_theta": 10000},
        },
    },
    "llama": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **_LLAMA},
    "qwen2": {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], **_LLAMA},
    "qwen3": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], **_LLAMA},
}


def write_checkpoint(folder, architecture="spark", *, seed=0, dtype="bfloat16", shards=1, **config_overrides):
    """Write a checkpoint of "spark", "llama", "qwen2" or "qwen3" with its tokenizer, and return its folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = _COMMON | _FAMILIES[architecture] | {"dtype": dtype} | config_overrides
    if architecture == "spark":
        layers = range(config["num_hidden_layers"])
        config.setdefault("layer_types", ["full_attention" if i % 4 == 3 else "sliding_attention" for i in layers])
    _write_json(folder / "config.json", config)
    rng = np.random.default_rng(seed)
    stored = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    tensors = {name: _draw(rng, name, shape).astype(stored) for name, shape in _shapes(architecture, config).items()}
    _write_shards(folder, tensors, shards)
    write_tokenizer(folder)
    return folder


def _shapes(architecture, config):
    hidden, mlp, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    if architecture == "spark":
        attention = {"q_k_v_proj.weight": (q + 2 * kv, hidden), "out_proj.weight": (hidden, q)}
        if config["headwise_attn_output_gate"]:
            attention["g_proj.weight"] = (config["num_attention_heads"], hidden)
    else:
        attention = {"q_proj.weight": (q, hidden), "k_proj.weight": (kv, hidden), "v_proj.weight": (kv, hidden)}
        attention["o_proj.weight"] = (hidden, q)
    if architecture == "qwen2":
        attention |= {"q_proj.bias": (q,), "k_proj.bias": (kv,), "v_proj.bias": (kv,)}
    if architecture == "qwen3":
        attention |= {"q_norm.weight": (size,), "k_norm.weight": (size,)}
    layer = {f"self_attn.{name}": shape for name, shape in attention.items()} | {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
    }
    table = (config["vocab_size"], hidden)
    shapes = {"model.embedding.weight" if architecture == "spark" else "model.embed_tokens.weight": table}
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    return shapes if config["tie_word_embeddings"] else shapes | {"lm_head.weight": table}


def _draw(rng, name, shape):
    if name.endswith(".bias"):
        return rng.normal(0, 0.3, shape)
    if len(shape) == 1:
        return rng.uniform(0.6, 1.4, shape)
    return rng.normal(0, 0.3 if "embed" in name or "lm_head" in name else shape[1] ** -0.5, shape)


def _write_shards(folder, tensors, shards):
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    weight_map = {}
    for number, names in enumerate(np.array_split(list(tensors), shards), 1):
        shard = f"model-{number:05}-of-{shards:05}.safetensors"
        save_file({name: tensors[name] for name in names.tolist()}, folder / shard, {"format": "pt"})
        weight_map |= dict.fromkeys(names.tolist(), shard)
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def write_tokenizer(folder):
    pairs = WORDS.split()
    tokens = [BOS, EOS, PAD, *sorted(pre_tokenizers.ByteLevel.alphabet()), *pairs, *TAGS]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [tuple(pair) for pair in pairs]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS, PAD])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS, "pad_token": PAD}
    _write_json(folder / "tokenizer_config.json", settings)
    _write_json(folder / "generation_config.json", {"bos_token_id": 0, "eos_token_id": 1})
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")
