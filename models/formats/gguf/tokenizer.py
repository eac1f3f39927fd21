"""Rebuild the tokenizer and chat format from a GGUF file's metadata."""

import math
import re
from dataclasses import dataclass
from typing import Any

import tokenizers
from gguf import TokenType
from pydantic import ConfigDict
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.tokenizer import ChatFormat, Tokenizer
from sparkport.runtime.progress import note
from sparkport.runtime.schema import Record

_FIX = "Pass the model's Hugging Face folder."
_SPACE = "▁"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPARK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+"
_MARKED = _WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+%(ending)s|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*%(ending)s|%(digits)s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Generation configs list these as stops, but a GGUF file often names only one of them.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)
_TAG = re.compile(r"<[^<>\s'\"{}]{3,}>|\[/?[A-Z_]{4,}\]")
# Phi-3's other tags swallow the white space after them. The file does not say so, and llama.cpp goes by its name.
_PHI3, _KEEP_SPACE = re.compile("(?i)phi-?3"), ("<unk>", "<s>", "<|endoftext|>")
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    n: n for n in ("top_k", "top_p", "min_p")
}


@dataclass(frozen=True)
class _Splitting:
    """The pre-tokenizer that a name in `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]
    nfc: bool = False
    whole_words: bool = False
    adds_bos: bool = False


_SPLITTINGS = {
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}")),
    "gpt-2": _Splitting((_GPT2,)),
    "dbrx": _Splitting((_WORDS % r"\p{N}{1,3}",)),
    "smaug-bpe": _Splitting((_WORDS % r"\p{N}{1,3}",), whole_words=True),
    "qwen35": _Splitting((_MARKED % r"\p{N}",)),
    "gpt-4o": _Splitting((_BY_CASE % {"ending": "(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "digits": r"\p{N}{1,3}"},)),
    "tekken": _Splitting((_BY_CASE % {"ending": "", "digits": r"\p{N}"},), whole_words=True, adds_bos=True),
    "spark2_5": _Splitting((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _SPARK, r"\p{N}")),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_WORDS % r"\p{N}",), nfc=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2"),
        _Splitting((_WORDS % r"\p{N}{1,3}",), whole_words=True, adds_bos=True),
    ),
}


class _Keys(Record):
    model_config = ConfigDict(extra="ignore", strict=True)

    model: str
    pre: str = "default"
    tokens: list[str]
    token_type: list[int] = []
    merges: list[str] = []
    scores: list[float] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    chat_template: str | None = None

    def known(self, token: int | None) -> int | None:
        return token if token is not None and 0 <= token < len(self.tokens) else None


def read_tokenizer(metadata: dict[str, Any], where: str) -> Tokenizer | None:
    own = {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata.items()}
    if "tokens" not in own or own.get("model") in ("none", "no_vocab"):
        return None
    keys = _Keys.parse(own, f"The tokenizer in {where}", _FIX)
    if keys.model not in ("gpt2", "llama", "gemma4") or (keys.model == "gpt2" and keys.pre not in _SPLITTINGS):
        raise SparkportError(
            f"{where} has a tokenizer ({keys.model}, {keys.pre}) that sparkport cannot rebuild. {_FIX}"
        )
    if keys.model == "gpt2" and keys.pre == "default":
        note(f"{where} does not name its pre-tokenizer. Using llama.cpp's default, which may split text differently.")
    ids = {token: i for i, token in reversed(list(enumerate(keys.tokens)))}
    by_default = keys.model != "gpt2" or _SPLITTINGS[keys.pre].adds_bos
    adds_bos = by_default if keys.add_bos_token is None else keys.add_bos_token
    # The converter copies Qwen's bos_token_id from the config, though its tokenizer has no BOS.
    bos = None if keys.pre == "qwen2" and not adds_bos else keys.known(keys.bos_token_id)
    eos = keys.known(keys.eos_token_id)
    try:
        tokenizer = _byte_level(keys, ids) if keys.model == "gpt2" else _sentencepiece(keys, ids)
        tokenizer.add_tokens(_whole_tokens(keys, bool(_PHI3.search(str(metadata.get("general.name"))))))
        _surround(tokenizer, first=bos if adds_bos else None, last=eos if keys.add_eos_token else None)
    except Exception as error:  # tokenizers raises the bare base class
        raise SparkportError(f"The tokenizer in {where} is damaged: {error}. {_FIX}") from None
    if keys.chat_template is None:
        note(
            f"Warning: {where} has no chat template, so a chat with it is plain text without turns. Ollama keeps "
            f"its templates outside the file. For an instruction-tuned model, {_FIX[0].lower()}{_FIX[1:]}"
        )
    elif cut := sorted(tag for tag in set(_TAG.findall(keys.chat_template)) - ids.keys() if tag.startswith("<|")):
        note(f"Warning: the chat template of {where} writes {', '.join(cut)}, which its vocabulary has no token for.")
    ends = (eos, keys.known(keys.eot_token_id), keys.known(keys.eom_token_id), *map(ids.get, _ENDS))
    stop = tuple(dict.fromkeys(token for token in ends if token is not None))
    named = {"bos": bos, "eos": eos, "unk": keys.known(keys.unknown_token_id), "pad": keys.known(keys.padding_token_id)}
    chat = ChatFormat(
        template=keys.chat_template,
        templates={name: text for name, text in _under("tokenizer.chat_template.", metadata) if isinstance(text, str)},
        bos=bos,
        eos=eos,
        stop=stop,
        special_tokens={f"{name}_token": keys.tokens[token] for name, token in named.items() if token is not None},
        generation={
            _SAMPLING[name]: value
            for name, value in _under("general.sampling.", metadata)
            if name in _SAMPLING and isinstance(value, int | float) and math.isfinite(value)
        },
    )
    return Tokenizer(tokenizer.to_str(), chat)


def _under(prefix: str, metadata: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(key.removeprefix(prefix), value) for key, value in metadata.items() if key.startswith(prefix)]


def _byte_level(keys: _Keys, ids: dict[str, int]) -> tokenizers.Tokenizer:
    splitting = _SPLITTINGS[keys.pre]
    tokenizer = tokenizers.Tokenizer(BPE(ids, _listed_merges(keys, ids), ignore_merges=splitting.whole_words))
    if splitting.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _listed_merges(keys: _Keys, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = [(left, right) for left, right in (merge.split(" ") for merge in keys.merges)]
    if lost := next((pair for pair in merges if "".join(pair) not in ids), None):
        raise ValueError(f"the merge {lost} gives no token")  # tokenizers would panic
    return merges


def _scored_merges(keys: _Keys, ids: dict[str, int]) -> list[tuple[str, str]]:
    """Return every way to cut a token in two as a merge, since SentencePiece joins the pair that scores best."""
    ranked = sorted(zip(keys.tokens, keys.scores, strict=True), key=lambda scored: -scored[1])
    cuts = ((token[:cut], token[cut:]) for token, _ in ranked for cut in range(1, min(len(token), 256)))
    return [(left, right) for left, right in cuts if left in ids and right in ids]


def _sentencepiece(keys: _Keys, ids: dict[str, int]) -> tokenizers.Tokenizer:
    merges = (_listed_merges if keys.model == "gemma4" else _scored_merges)(keys, ids)
    unknown = keys.tokens[keys.known(keys.unknown_token_id) or 0]
    tokenizer = tokenizers.Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if keys.add_space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    # genai reads any `Strip`, even of nothing, as a space to be put before every text.
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * len(prefix))
    return tokenizer


def _whole_tokens(keys: _Keys, phi3: bool) -> list[AddedToken]:
    """Return the tokens that a text is cut at. Some converters leave a turn's tags typed as ordinary tokens."""
    tags, found = {*_ENDS, *_TAG.findall(keys.chat_template or "")}, []
    for token, kind in zip(keys.tokens, keys.token_type, strict=False):
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED) or token in tags:
            special = kind != TokenType.USER_DEFINED or token in _ENDS
            found.append(AddedToken(token, normalized=False, special=special, rstrip=phi3 and token not in _KEEP_SPACE))
    return found


def _surround(tokenizer: tokenizers.Tokenizer, first: int | None, last: int | None) -> None:
    if added := [(name, token) for name, token in (("first", first), ("last", last)) if token is not None]:
        template = ["first"] * (first is not None) + ["$A"] + ["last"] * (last is not None)
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=added)
