"""What the source model says: read from a file that an earlier gate saved, or else asked of the model itself."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from itertools import cycle, islice

import numpy as np

from sparkport.models.reference import Reference
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import key_of
from sparkport.validate.gate.record import NotChecked
from sparkport.validate.gate.replies import Reply
from sparkport.validate.saved_reference import BLOCK_ROWS, SavedReference
from sparkport.validate.source import LazySource

# Enough of the fp32 model's own text to show how it goes on, where the bundle is right anyway.
_PAST_DIFFERENCE = 24
# These bound the logits that a file holds of a long chat.
_CHAT_ROWS = 1024
_EDGE_ROWS = 64


@dataclass(frozen=True)
class LongChat:
    """A chat whose `tokens` fill the context. The fp32 model's `logits` are known at `positions`, and read by index."""

    tokens: list[int]
    positions: Array
    logits: Callable[[int, int], Array]

    def blocks(self) -> Iterator[Array]:
        count = len(self.positions)
        return (self.logits(at, min(at + BLOCK_ROWS, count)) for at in range(0, count, BLOCK_ROWS))


def lacking(what: str) -> NotChecked:
    fix = "Write a fuller one with `sparkport gate BUNDLE --save-reference`."
    return NotChecked(f"{what}: the saved reference lacks that, and the fp32 model is not available. {fix}")


def reference_answer(reference: Reference, stop: tuple[int, ...], reply: Reply, whole: bool) -> list[int]:
    """Return the fp32 model's answer. One pass finds how far it agrees with the reply, and it generates from there."""
    hidden = reference.hidden([reply.prompt + reply.tokens[:-1]])[0][-len(reply.tokens) :]
    blocks = np.split(hidden, range(BLOCK_ROWS, len(hidden), BLOCK_ROWS))
    chosen = [token for block in blocks for token in reference.head(block).argmax(-1).tolist()]
    same = next((i for i, token in enumerate(reply.tokens) if token != chosen[i]), len(chosen))
    tokens = chosen[: same + 1]
    room = reply.case.max_tokens - len(tokens)
    if tokens[-1] in stop or not room:
        return tokens
    return tokens + reference.generate(reply.prompt + tokens, room if whole else min(room, _PAST_DIFFERENCE), stop)


@dataclass
class Expected:
    """The source model's results. With a `saved` file the source may be missing, and what neither has is None."""

    bundle: Bundle
    source: LazySource
    saved: SavedReference | None = None
    saving: bool = False
    learnt: dict[str, Array | Iterable[Array]] = field(default_factory=dict)
    """The source model's results so far, under the keys of a saved reference."""

    def long_chat(self, tokens: list[int]) -> LongChat:
        """Return the saved file's chat, or run `tokens` if that one is missing or shorter and the model is
        available.
        """
        context, saved = len(tokens), self.saved
        if saved and "chat.tokens" in saved and (len(saved["chat.tokens"]) >= context or not self.runs):
            tokens, positions = list(islice(cycle(saved["chat.tokens"].tolist()), context)), saved["chat.positions"]
            return LongChat(tokens, positions[positions < context], lambda *rows: saved.rows("chat.logits", *rows))
        if not self.runs:
            return LongChat(tokens, np.empty(0, int), lambda *_: np.empty(0))
        edge, reference = np.arange(min(_EDGE_ROWS, context)), self.source.reference
        positions = np.unique(np.r_[edge, np.linspace(0, context - 1, _CHAT_ROWS).round(), context - 1 - edge])
        positions = positions.astype(np.int64)
        hidden = reference.hidden([tokens])[0][positions]
        chat = LongChat(tokens, positions, lambda start, stop: reference.head(hidden[start:stop]))
        self.learnt |= {"chat.tokens": np.array(tokens), "chat.positions": positions, "chat.logits": chat.blocks()}
        return chat

    def answer(self, reply: Reply, whole: bool) -> list[int] | None:
        key = f"answer.{key_of(reply.prompt, reply.case.max_tokens)}"
        if self.saved and key in self.saved:
            return self.saved[key].tolist()
        if self.saved and not (whole and self.runs):
            return None
        stop = self.bundle.manifest.chat.stop
        tokens = reference_answer(self.source.reference, stop, reply, whole or self.saving)
        self.learnt[key] = np.array(tokens)
        return tokens

    @cached_property
    def _opens(self) -> bool:
        try:
            self.source.checkpoint  # noqa: B018
        except SparkportError:
            if self.saved is None:
                raise
            return False
        return True

    @property
    def runs(self) -> bool:
        """Whether the fp32 model is available."""
        return self.saved is None or (find_spec("torch") is not None and self._opens)

    def text(self, key: str, ask: Callable[[], str]) -> str | None:
        """Return the file's text of this key, or else what `ask` reads from the source's files."""
        if self.saved and key in self.saved:
            return self.saved[key].tobytes().decode()
        if not self._opens:
            return None
        text = ask()
        self.learnt[key] = np.frombuffer(text.encode(), np.uint8)
        return text
