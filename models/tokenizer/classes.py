"""transformers' tokenizer classes. Each keeps the vocabulary of tokenizer.json, and splits text in its own way.

The few that decoders use are described here, so that reading a model need not import transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sparkport.models.tokenizer.settings import Settings

_AS_SAVED = "TokenizersBackend"
_OVERRULED = {
    "qwen2": "Qwen2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    **dict.fromkeys(("granite", "granitemoe", "mistral", "phi3"), _AS_SAVED),
}
_BY_DEFAULT = {
    "qwen3_5_text": "Qwen3_5Tokenizer",
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer"),
}
_END = "<|endoftext|>"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN3_5_WORDS = _QWEN2_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_TO_TEXT = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


@dataclass(frozen=True)
class TokenizerClass:
    steps: dict[str, Any] = field(default_factory=dict)
    """The entries of tokenizer.json that it replaces."""
    model: dict[str, Any] = field(default_factory=dict)
    """The entries of tokenizer.json's `model` that it replaces."""
    named_tokens: dict[str, str] = field(default_factory=dict)
    resets_special_tokens: bool = False


def tokenizer_class(saved: dict[str, Any], settings: Settings, config: dict[str, Any]) -> TokenizerClass | None:
    """Return the class that AutoTokenizer picks, or None for one that only transformers knows."""
    model_type, declared = config.get("model_type", ""), settings.tokenizer_class or config.get("tokenizer_class")
    name = str(_OVERRULED.get(model_type) or declared or _BY_DEFAULT.get(model_type, _AS_SAVED)).removesuffix("Fast")
    misnamed = name == "LlamaTokenizer" and "ByteLevel" in str([saved.get("pre_tokenizer"), saved.get("decoder")])
    if name in _CLASSES and not misnamed:
        return _CLASSES[name](settings) if "merges" in saved["model"] else None
    return TokenizerClass() if name in (_AS_SAVED, "PreTrainedTokenizer") or misnamed or settings.auto_map else None


def _gpt2(settings: Settings) -> TokenizerClass:
    return TokenizerClass(
        {"normalizer": None, "pre_tokenizer": _byte_level(settings.add_prefix_space), "decoder": _byte_level(True)},
        _bpe(falls_back=False),
        dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END),
    )


def _qwen2(settings: Settings, pattern: str = _QWEN2_WORDS) -> TokenizerClass:
    words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    split = {"type": "Sequence", "pretokenizers": [words, _byte_level(settings.add_prefix_space, use_regex=False)]}
    return TokenizerClass(
        {"normalizer": {"type": "NFC"}, "pre_tokenizer": split, "decoder": _byte_level(True)},
        _bpe(falls_back=False),
        dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END),
        resets_special_tokens=True,
    )


def _llama(settings: Settings) -> TokenizerClass:
    prefixed = settings.add_prefix_space is not False
    scheme = "never" if not prefixed else "always" if settings.legacy else "first"
    split = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed
    return TokenizerClass(
        {"normalizer": None, "pre_tokenizer": split, "decoder": {"type": "Sequence", "decoders": _TO_TEXT + strip}},
        _bpe(falls_back=True),
        {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    )


def _gemma(settings: Settings) -> TokenizerClass:
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    unknown = settings.named_tokens.get("unk_token")
    return TokenizerClass(
        {"normalizer": spaces, "pre_tokenizer": split, "decoder": {"type": "Sequence", "decoders": _TO_TEXT}},
        _bpe(falls_back=True) | {"unk_token": unknown.content if unknown else "<unk>"},
        {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    )


def _byte_level(prefix: bool | None, use_regex: bool = True) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": bool(prefix), "trim_offsets": True, "use_regex": use_regex}


def _bpe(falls_back: bool) -> dict[str, Any]:
    return {"dropout": None, "unk_token": None, "ignore_merges": False} | dict.fromkeys(
        ("fuse_unk", "byte_fallback"), falls_back
    )


_CLASSES: dict[str, Callable[[Settings], TokenizerClass]] = {
    "GPT2Tokenizer": _gpt2,
    "Qwen2Tokenizer": _qwen2,
    "Qwen3_5Tokenizer": partial(_qwen2, pattern=_QWEN3_5_WORDS),
    "LlamaTokenizer": _llama,
    "GemmaTokenizer": _gemma,
}
