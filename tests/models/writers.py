"""Write tiny checkpoints in the other formats, with each format's own library."""

import json
import re
import shutil

import gguf
import numpy as np

from sparkport.calibration.data.corpus import BUILT_IN
from tests.models.editing import tensors_of

_GGUF_MODULES = {
    "model.embedding": "token_embd",
    "self_attn.q_k_v_proj": "attn_qkv",
    "self_attn.g_proj": "attn_gate",
    "self_attn.out_proj": "attn_output",
}


def write_gguf(folder, path, kind="F32", metadata=None, extra=None, **writer_options):
    """What llama.cpp's converter writes, through `gguf.GGUFWriter`. The slow tests run the converter itself."""
    config = json.loads((folder / "config.json").read_text())
    family, size = config["model_type"], config["head_dim"]
    keys = {
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": size,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config.get("rope_theta"),
    }
    if family == "spark2_5":
        keys["attention.sliding_window"] = config["sliding_window"]
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
        for suffix, layer_type in (("", "full_attention"), ("_swa", "sliding_attention")):
            rope = config["rope_parameters"][layer_type]
            keys[f"rope.freq_base{suffix}"] = float(rope["rope_theta"])
            keys[f"rope.dimension_count{suffix}"] = int(size * rope["partial_rotary_factor"])
    writer = gguf.GGUFWriter(path, family, **writer_options)
    for key, value in ({f"{family}.{k}": v for k, v in keys.items()} | _tokenizer(folder) | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors_of(folder).items():
        values = values.astype(np.float32)
        if family == "llama" and re.search("[qk]_proj", name):
            interleaved = np.arange(len(values)).reshape(-1, 2, size // 2).transpose(0, 2, 1).ravel()
            values = values[interleaved]
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(_gguf_name(name), gguf.quantize(values, stored), raw_dtype=stored)
    for name, values in (extra or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _gguf_name(name):
    for module, renamed in _GGUF_MODULES.items():
        if module in name:
            return name.replace(module, renamed).replace("model.layers", "blk")
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 8).get_name(name, (".weight", ".bias"))


def _tokenizer(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    added = {token["content"]: 3 if token["special"] else 4 for token in tokenizer["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [added.get(token, 1) for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }


def write_sentencepiece(folder):
    """A tokenizer.model of 500 pieces, in place of the folder's tokenizer.json."""
    import sentencepiece

    lines = iter((BUILT_IN / "english.txt").read_text("utf-8").splitlines())
    options = {"model_type": "bpe", "vocab_size": 500, "byte_fallback": True, "normalization_rule_name": "identity"}
    options["remove_extra_whitespaces"] = False
    with (folder / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, minloglevel=2, **options)
    (folder / "tokenizer.json").unlink()


def as_published(folder):
    """Give a config the keys that Google and IBM publish and other tools read, where transformers saves newer ones."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if by_layer := text.pop("per_layer_config", None):
        full = next(iter(by_layer.values()))
        text |= {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full.get("num_key_value_heads")}
    if "rope_theta" in text["rope_parameters"]:
        text["rope_theta"] = text["rope_parameters"]["rope_theta"]
    if "num_local_experts" in text and text["model_type"] == "qwen3_moe":
        text["num_experts"] = text.pop("num_local_experts")
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": text["vocab_size"]}))


def write_mlx(folder, out, **options):
    """Convert with mlx-lm; return the weights that mlx-lm decodes from the result."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm import convert
    from mlx_lm.utils import dequantize_model, load_model

    convert(str(folder), str(out), quantize=True, **options)
    decoded = dequantize_model(load_model(out)[0]).parameters()
    return {name: np.array(values.astype(mx.float32)) for name, values in tree_flatten(decoded)}


def write_compressed(folder, out, groups, ignore=()):
    """Compress with compressed-tensors; return the weights that it decodes.

    `groups` is a list of (targets, weights arguments, format).
    """
    import torch
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from safetensors.torch import load_file, save_file

    model = _modules(load_file(folder / "model.safetensors"))
    schemes = {f"group_{i}": {"targets": t, "weights": w, "format": f} for i, (t, w, f) in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            grouped = module.weight.data.reshape(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(grouped.amin(-1), grouped.amax(-1), scheme.weights)
            module.weight_scale.data.copy_(scale)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(folder, out)
    save_file({name: values.contiguous() for name, values in model.state_dict().items()}, out / "model.safetensors")
    compressor.update_config(str(out))
    compressor.decompress_model(model)
    return {name: values.to(torch.float32).numpy() for name, values in model.state_dict().items()}


def _modules(tensors):
    """A torch module tree with these weights. The quantiser needs names and classes, and no forward."""
    from torch import nn

    root = nn.Module()
    for name, values in tensors.items():
        *parents, last, parameter = name.split(".")
        owner = root
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, nn.Module())
            owner = getattr(owner, parent)
        is_matrix = parameter == "weight" and values.ndim in (2, 3) and "conv" not in last
        leaf = nn.Linear(*values.shape[:-3:-1], bias=False) if is_matrix else getattr(owner, last, nn.Module())
        leaf = nn.Embedding(*values.shape) if is_matrix and "embed" in last else leaf
        if is_matrix and hasattr(owner, last):
            leaf.bias = getattr(owner, last).bias
        setattr(leaf, parameter, nn.Parameter(values, requires_grad=False))
        owner.add_module(last, leaf)
    return root


def in_genai(tokenizer, folder):
    """Return a function that encodes a text in stock genai, from the files that a package has for this tokenizer."""
    import onnxruntime_genai as og

    from sparkport.export.genai.tokenizer import write_tokenizer

    write_tokenizer(tokenizer, folder)
    model = {"type": "decoder", "context_length": 8, "vocab_size": 8, "decoder": {}}
    (folder / "genai_config.json").write_text(json.dumps({"model": model}))
    theirs = og.Tokenizer(str(folder))
    return lambda text: theirs.encode(text).tolist() if text else []
