"""Compare a bundle's tokenizer, chat template and stop tokens with the source's, by what they do."""

import json
from hashlib import sha256

import tokenizers

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.validate.gate.cases import check_cases
from sparkport.validate.gate.expected import lacking
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.subjects import BundleSubject, PackageSubject

# A saved reference holds hashes of what these give, so another text needs another name.
_PLAIN = "The quick brown fox, in 1984, paid $12.50 for it.\nIt's QUITE a story: naïve, 你好, and print(x + 1)!"
_UNUSUAL = "  a\n\n1.\t x \r\n   23456 e\u0301 ﬁ Ａ\u00a0😀 WE'LL <b>... \n"
_SPLITTING = "splitting of unusual text"
_SINCE_FORMAT_2 = ("further chat templates", "names of special tokens", "generation config")


def check_bundle(subject: BundleSubject) -> Findings:
    source = subject.expected.source
    hashes = subject.expected.text("tokenizer", lambda: json.dumps(tokenizer_hashes(source.checkpoint.tokenizer())))
    if hashes is None:
        yield lacking("The tokenizer, chat template and stop tokens")
    else:
        try:
            result = check_tokenizer(subject.bundle.tokenizer, json.loads(hashes), "bundle")
        except SparkportError as error:
            result = Check(name="tokenizer", passed=False, detail=str(error))
        yield result
        if not result.passed:
            return
    # The user's text and cases are read as soon as the tokenizer is known to be sound, and refused before long work.
    subject.text  # noqa: B018
    if subject.cases:
        check_cases(subject.bundle.require_tokenizer(), subject.cases)


def check_package(subject: PackageSubject) -> Findings:
    """Check the package's tokenizer against the saved reference, where there is no bundle to compare genai with."""
    if subject.bundle or subject.tokenizer is None:
        return
    if subject.saved is None or "tokenizer" not in subject.saved:
        yield lacking("The tokenizer, chat template and stop tokens against the source's")
        return
    source = json.loads(subject.saved["tokenizer"].tobytes())
    # For genai's sake, a package's decoder may keep the space that SentencePiece puts before a text.
    if _hash(subject.tokenizer.decode(subject.tokenizer.encode(_PLAIN)).removeprefix(" ")) == source.get("decoding"):
        del source["decoding"]
    yield check_tokenizer(subject.tokenizer, source, "package")


def tokenizer_hashes(tokenizer: Tokenizer | None) -> dict[str, str]:
    """Return a hash of each part of the tokenizer, under the name that a user would give that part."""
    if tokenizer is None:
        return {}
    inner, chat = tokenizers.Tokenizer.from_str(tokenizer.tokenizer_json), tokenizer.chat
    vocabulary = sorted(inner.get_vocab().items())
    special = sorted(number for number, token in inner.get_added_tokens_decoder().items() if token.special)
    added = "a ".join(token.content for _, token in sorted(inner.get_added_tokens_decoder().items()))
    parts = {
        "vocabulary": vocabulary,
        # An entry of the vocabulary is put together by the merges that lead to it.
        "merges": [[piece.id for piece in inner.model.tokenize(entry)] for entry, _ in vocabulary],
        "special tokens": [special, tokenizer.encode(added), chat.bos, chat.eos],
        "splitting of text": tokenizer.encode(_PLAIN, special=True),
        _SPLITTING: tokenizer.encode(_UNUSUAL),
        "decoding": tokenizer.decode(tokenizer.encode(_PLAIN)),
        "chat template": chat.template,
        "stop tokens": sorted(chat.stop),
        **dict(zip(_SINCE_FORMAT_2, (chat.templates, chat.special_tokens, chat.generation), strict=True)),
    }
    return {name: _hash(part) for name, part in parts.items()}


def _hash(part: object) -> str:
    return sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()


def check_tokenizer(tokenizer: Tokenizer | None, source: dict[str, str], kind: str) -> Check:
    found = tokenizer_hashes(tokenizer)
    if not (tokenizer and source):
        problems = [f"Only the {'source' if source else 'bundle'} has a tokenizer."] * (found != source)
        return Check.of("tokenizer", problems, "Neither the bundle nor the source has a tokenizer.")
    differing = [name for name in found if found[name] != source.get(name, found[name])]
    detail = "The vocabulary, merges, chat template and stop tokens match the source."
    if tokenizer.chat.generation is None:  # release 0.1.0 made it, and took tokenizer.json as it was saved
        detail += " Transformers splits some unusual text differently: build again to follow it." * (
            _SPLITTING in differing
        )
        differing = [name for name in differing if name not in (_SPLITTING, *_SINCE_FORMAT_2)]
    problems = [f"The tokenizer differs from the source's in its {', '.join(differing)}. Make the {kind} again."]
    return Check.of("tokenizer", problems * bool(differing), detail)
