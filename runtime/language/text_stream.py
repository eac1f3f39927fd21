"""Text from tokens that come one at a time."""

import re
from collections.abc import Sequence

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class TextStream:
    """A streaming decoder, whose pieces join to what decoding all the tokens at once gives `after` a prompt."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, hidden: frozenset[int], after: Sequence[int] = ()) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        self._held: list[int] = []
        # A decoder drops the space that opens a text, so new tokens are decoded behind some that were shown.
        shown = [token for token in after if self._visible(token)]
        start = next((at for at in reversed(range(len(shown))) if not self._is_byte(shown[at])), 0)
        self._shown = shown[start:]

    def __call__(self, token: int) -> str:
        if not self._visible(token):
            return ""
        self._held.append(token)
        # One broken byte spoils its whole run of byte tokens, so a run has no text until it ends.
        if self._is_byte(token) or self._text().endswith("\ufffd"):
            return ""
        return self.flush()

    def flush(self) -> str:
        """Return the text that was held back, even if a character is unfinished."""
        text = self._text()
        self._shown, self._held = self._held or self._shown, []
        return text

    def _text(self) -> str:
        before, both = self._decode(self._shown), self._decode(self._shown + self._held)
        return both[len(before) :] if both.startswith(before) else self._decode(self._held)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _visible(self, token: int) -> bool:
        return token not in self._hidden and self._tokenizer.id_to_token(token) is not None

    def _is_byte(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""))
