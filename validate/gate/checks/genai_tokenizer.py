"""Check genai's own tokenizer, which may read the same files differently."""

import unicodedata
from collections.abc import Iterator

from sparkport.runtime.backends.worker.connection import Connection
from sparkport.runtime.errors import BackendError
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.text import read_text
from sparkport.validate.gate.record import Check, Findings, NotChecked
from sparkport.validate.gate.subjects import PackageSubject
from sparkport.validate.held_out import HELD_OUT_TEXTS

_AWKWARD = (
    " A leading space, two  spaces,\ta tab and a trailing one ",
    "In 2024,  12345 items cost $1,299.50 (x2 = 3rd).",
    "I'm sure they'LL say it's Zoë's café.\r\n\r\nNew paragraph\n",
    "def f(x):\n    return [\n        1,\n    ]\n",
    "Привет, мир. مرحبا بالعالم. こんにちは。안녕하세요. 🙂👍🏽",
)
_SHOWN = 40


def check(subject: PackageSubject) -> Findings:
    if subject.tokenizer:
        yield check_tokenizer(subject.genai, subject.tokenizer)
    else:
        yield NotChecked("genai's tokenizer, since the model has none.")


def check_tokenizer(genai: Connection, tokenizer: Tokenizer) -> Check:
    paragraphs = (part for file in sorted(HELD_OUT_TEXTS.glob("*.txt")) for part in read_text(file).split("\n\n"))
    # genai applies no Unicode normaliser, and what a keyboard types is composed already.
    texts = [unicodedata.normalize("NFC", text) for text in (*_AWKWARD, *paragraphs) if text.strip()]
    # As an app's text arrives, since what precedes a text can change its first token.
    prompts = [tokenizer.render_chat([{"role": "user", "content": text}]) for text in texts]
    try:
        problems = list(_encoding(genai, tokenizer, prompts))
        problems += _decoding(genai, tokenizer, texts)
    except BackendError as error:
        return Check(name="tokenizer", passed=False, detail=str(error))
    if problems:
        problems.insert(0, "genai reads this tokenizer differently, so the app must tokenise with another library.")
    same = f"genai encodes and decodes {len(texts)} texts as the source's tokenizer does."
    return Check.of("tokenizer", problems, same)


def _encoding(genai: Connection, tokenizer: Tokenizer, texts: list[str]) -> Iterator[str]:
    for text, tokens in zip(texts, genai.call("encode text", "encode", texts), strict=True):
        if tokens != (wanted := tokenizer.encode(text)):
            at = next((i for i, pair in enumerate(zip(tokens, wanted, strict=False)) if pair[0] != pair[1]), -1)
            yield f"{tokenizer.decode(wanted[at:][:3])!r} is encoded as {tokens[at:][:3]}, not {wanted[at:][:3]}."


def _decoding(genai: Connection, tokenizer: Tokenizer, texts: list[str]) -> Iterator[str]:
    """Yield the texts that genai decodes wrongly. Leading spaces are ignored, since a stream cannot drop them."""
    sequences = [tokenizer.encode(text) for text in texts]
    for tokens, streamed in zip(sequences, genai.call("decode tokens", "decode", sequences), strict=True):
        if (text := streamed.lstrip(" ")) != (wanted := tokenizer.decode(tokens).lstrip(" ")):
            yield f"Decoding gives {parting(text, wanted)}."


def parting(text: str, right: str) -> str:
    at = next((i for i, (a, b) in enumerate(zip(text, right, strict=False)) if a != b), min(len(text), len(right)))
    return f"{text[at:][:_SHOWN]!r} in place of {right[at:][:_SHOWN]!r}"
