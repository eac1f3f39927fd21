"""Answers that are valid by construction: llguidance says which tokens may come next."""

import json
from typing import Any

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.schemas import enforceable
from sparkport.runtime.language.tokenizer import Tokenizer

# With free whitespace, a small model can pad an answer for ever.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    """A vocabulary, prepared once for any number of grammars."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        try:
            import llguidance
        except ModuleNotFoundError:
            raise SparkportError("A schema or a forced call needs llguidance. Install 'sparkport[schema]'.") from None
        self._library, self._vocab, self._stop = llguidance, vocab, list(tokenizer.chat.stop)
        try:
            self._words = llguidance.LLTokenizer(
                tokenizer.tokenizer_json, max(vocab, tokenizer.size), self._stop or None
            )
        except ValueError as error:
            raise SparkportError(f"llguidance cannot use this tokenizer: {error}. Leave the schema out.") from None

    def token_bytes(self, token: int) -> bytes:
        return self._words.decode_bytes([token])

    def constraint(self, options: Options) -> "Grammar":
        limits = self._library.LLParserLimits(verbose_errors=False)
        return Grammar(self._library.LLMatcher(self._words, lark(options), log_level=0, limits=limits), self._vocab)


class Grammar:
    def __init__(self, matcher: Any, vocab: int) -> None:
        self._matcher, self._vocab = matcher, vocab
        self.allowed()

    def allowed(self) -> Array:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._vocab]
        self._check()
        return np.asarray(mask != 0)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @property
    def complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().splitlines()[0]
            raise SparkportError(f"The JSON schema cannot be enforced: {cause}. Correct or simplify it.")


def lark(options: Options) -> str:
    """Return the grammar of an answer under the schema, or of a call as one JSON object."""
    forms = [] if options.must_call else [_json(enforceable(options.json_schema or {}))]
    for function in (tool["function"] for tool in options.offered_tools):
        if options.tool_choice in ("auto", "required", function["name"]):
            opening = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": '
            arguments = enforceable(function.get("parameters") or {}, closed=True)
            forms.append(f'{json.dumps(opening, ensure_ascii=False)} {_json(arguments)} "}}"')
    return "start: " + " | ".join(forms)


def _json(schema: Any) -> str:
    return "%json " + json.dumps({"x-guidance": SPACING} | schema)
