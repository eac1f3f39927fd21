"""Give a tiny checkpoint the outliers that trained models have, and that the calibration methods exist for.

Gaussian weights round well as they are, so on them a method can be broken without any figure moving.
"""

import json
import re

import ml_dtypes  # noqa: F401  (it teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

# Channels of the residual stream. One has the same value for every token, and so serves as a bias.
_CONSTANT, _HUGE = 5, [11, 40]
_FIRST_TOKEN = 30_000  # SmolLM2-135M's stream reaches about this at position 0
# A real first token is huge by its position, and this one wherever it stands. So the chats of a corpus, which are
# strung together, must not have it.
_TEMPLATE = "{{ bos_token if add_generation_prompt }}{% for turn in messages %}{{ turn['content'] }}{% endfor %}"
_INPUT_NORMS = {"input_layernorm": ("q_proj", "k_proj", "v_proj", "g_proj"), "mlp_norm": ("gate_proj", "up_proj")}


def plant_outliers(folder, *, seed=0):
    """Rewrite in place a checkpoint of any family, from tests/tiny.py or tests/families.py, and return its folder."""
    config = json.loads((folder / "config.json").read_text())
    shards = {file: load_file(file) for file in sorted(folder.glob("*.safetensors"))}
    tensors = {name: tensor.astype(np.float32) for shard in shards.values() for name, tensor in shard.items()}
    random = np.random.default_rng(seed)
    dense = {name: tensor for name, tensor in tensors.items() if not re.search("vision|multi_modal|experts", name)}
    model = _Model(config | config.get("text_config", {}), dense)
    _shape_the_embedding(model, random)
    for layer in model.layers:
        _heavy_tails(layer, random)
        _huge_inputs(layer)
        if "v_proj" in layer:
            _huge_values(layer)
        if "up_proj" in layer:
            _huge_products(layer)
        if "k_proj" in layer:
            _offset_keys(layer)
    model.restore_gains()
    for file, shard in shards.items():
        save_file({name: tensors[name].astype(old.dtype) for name, old in shard.items()}, file, {"format": "pt"})
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder


def plant_growing_rows(folder):
    """As in real models: a neuron of each layer fires on the first token alone, and adds ever more to one channel."""
    [file] = folder.glob("*.safetensors")
    tensors, gemma = load_file(file), "gemma" in (folder / "config.json").read_text()
    for name, tensor in tensors.items():
        growth = 4.0 ** min(2, int(number[1])) if (number := re.search(r"layers\.(\d+)", name)) else 0
        own = not re.search(r"experts\.[1-9]", name)
        if "embed_tokens" in name:
            tensor[:, _CONSTANT] = 0
            tensor[0, _CONSTANT] = 20
        elif name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            tensor[_CONSTANT] = 0
            if own and "down_proj" in name:
                tensor[_CONSTANT, 3] = 0.2
        elif own and name.endswith(("gate_proj.weight", "up_proj.weight")):
            tensor[3] = 0
            tensor[3, _CONSTANT] = 4 * growth**0.5
        elif gemma and "post_feedforward" in name:
            tensor[_CONSTANT] = 10 * growth
        elif name == "model.norm.weight":  # a tied head would otherwise give that token a huge logit
            tensor[_CONSTANT] = 0.02 - gemma
    save_file(tensors, file, {"format": "pt"})
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder


def plant_uneven_gains(folder):
    """As in SmolLM2, but more so: where the stream is loud, the norms' gains are small."""
    [file] = folder.glob("*.safetensors")
    tensors = load_file(file)
    for name, tensor in tensors.items():
        loud = np.arange(tensor.shape[-1]) % 4 > 0
        if "embed" in name:
            tensor[:, ~loud] /= 8
        elif name.endswith("layernorm.weight"):
            tensor[loud] /= 4
            tensor[~loud] *= 4
        elif name == "model.norm.weight":
            tensor /= 4
    save_file(tensors, file, {"format": "pt"})
    return folder


class _Model:
    """Views of the tensors under Llama's names: fused matrices cut apart, and gains as they multiply."""

    def __init__(self, config, tensors):
        self.first_token = config.get("bos_token_id") or 0
        self._stored_less_one = [
            tensor for name, tensor in tensors.items() if "norm" in name and re.match("gemma[23]", config["model_type"])
        ]
        for gain in self._stored_less_one:
            gain += 1
        [self.embedding] = [t for name, t in tensors.items() if re.search(r"(embed_tokens|embedding)\.weight$", name)]
        [self.final_gain] = [t for name, t in tensors.items() if name.endswith("model.norm.weight")]
        self.layers = [_layer(config, tensors, index) for index in range(config["num_hidden_layers"])]

    def restore_gains(self):
        for gain in self._stored_less_one:
            gain -= 1


def _layer(config, tensors, index):
    layer = {n.split(".")[-2]: t for n, t in tensors.items() if f".layers.{index}." in n and n.endswith(".weight")}
    layer.setdefault("o_proj", layer.get("out_proj"))
    layer["mlp_norm"] = layer.get("pre_feedforward_layernorm", layer["post_attention_layernorm"])
    queries = layer["o_proj"].shape[1]
    for fused in layer.keys() & {"q_k_v_proj", "qkv_proj"}:
        layer["q_proj"], keys_and_values = np.split(layer[fused], [queries])
        layer["k_proj"], layer["v_proj"] = np.split(keys_and_values, 2)
    if "gate_up_proj" in layer:
        layer["gate_proj"], layer["up_proj"] = np.split(layer["gate_up_proj"], 2)
    return layer | {"head_dim": queries // config["num_attention_heads"]}


def _shape_the_embedding(model, random):
    """Channels that move together, the constant one, and a first token that dwarfs all others."""
    table, hidden = model.embedding, model.embedding.shape[1]
    directions = np.linalg.qr(random.normal(size=(hidden, hidden)))[0]
    mixed = table / np.arange(1, hidden + 1) ** 0.75 @ directions
    size = max(1, 3 * table.std())
    table[:] = mixed * size / mixed.std()
    table[:, _CONSTANT] = 2 * size
    table[model.first_token, _CONSTANT] = -_FIRST_TOKEN
    model.final_gain *= 0.3 / size
    model.final_gain[_CONSTANT] = 10 / _FIRST_TOKEN  # a tied head would otherwise give that token a huge logit


def _heavy_tails(layer, random):
    """One large weight in every 32, which no scale evens out and a rotation does."""
    for name in sorted(layer.keys() & {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}):
        matrix = layer[name]
        spread = matrix.std()
        large = (np.arange(matrix.shape[1]) + random.integers(32, size=(len(matrix), 1))) % 32 == 0
        matrix[large] = 14 * spread * np.sign(matrix[large])
        matrix *= spread / matrix.std()


def _huge_inputs(layer):
    for norm, readers in _INPUT_NORMS.items():
        layer[norm][_HUGE] *= 16
        for name in layer.keys() & readers:
            layer[name][:, _HUGE] /= 16


def _huge_values(layer):
    layer["v_proj"][3 :: layer["head_dim"]] *= 32
    layer["o_proj"][:, 3 :: layer["head_dim"]] /= 32


def _huge_products(layer):
    """Loud neurons with small weights, and all but silent ones with huge weights, which `smooth` only half tames."""
    for neurons, factor in ((slice(7, None, 32), 16), (slice(20, None, 32), 1 / 1024)):
        layer["up_proj"][neurons] *= factor
        layer["down_proj"][:, neurons] /= factor
    layer["down_proj"] *= 2


def _offset_keys(layer):
    """In each head's two channels that RoPE turns least, the keys are huge and far from zero."""
    half = layer["head_dim"] // 2
    slowest = slice(half - 1, None, half)
    layer["k_proj"][slowest, _CONSTANT] += 1
    layer.get("k_norm", layer["k_proj"])[slowest] *= 32
    layer.get("q_norm", layer["q_proj"])[slowest] /= 32
