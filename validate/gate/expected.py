"""What the source model says: read from a file that an earlier gate saved, or else asked of the model itself."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from sparkport.models.carry import Carry
from sparkport.models.reference import Reference
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import key_of
from sparkport.validate.gate.chat import Reply
from sparkport.validate.gate.tokenizer import tokenizer_hashes
from sparkport.validate.gate.untouched import source_digests, untouched_names
from sparkport.validate.parity import layer_outputs
from sparkport.validate.saved_reference import BLOCK_ROWS, SavedReference
from sparkport.validate.source import LazySource

# Enough of the fp32 model's own text to show how it goes on, where the bundle is right anyway.
_PAST_DIFFERENCE = 24
# These bound the logits that a file holds of a long chat.
_CHAT_ROWS = 1024
_EDGE_ROWS = 64


@dataclass(frozen=True)
class LongChat:
    """`tokens` fill the context. The fp32 model's `logits` are known at `positions`, and are asked for by index."""

    tokens: list[int]
    positions: Array
    logits: Callable[[int, int], Array]

    def blocks(self) -> Iterator[Array]:
        count = len(self.positions)
        return (self.logits(at, min(at + BLOCK_ROWS, count)) for at in range(0, count, BLOCK_ROWS))

    def rows(self) -> Iterator[Array]:
        return (row for block in self.blocks() for row in block)


def reference_answer(reference: Reference, stop: tuple[int, ...], reply: Reply, whole: bool) -> list[int]:
    """One pass over the reply finds how far the fp32 model would have said the same; it generates only from there."""
    hidden = reference.hidden([reply.prompt + reply.tokens[:-1]])[0][-len(reply.tokens) :]
    blocks = np.split(hidden, range(BLOCK_ROWS, len(hidden), BLOCK_ROWS))
    chosen = [token for block in blocks for token in reference.head(block).argmax(-1).tolist()]
    same = next((i for i, token in enumerate(reply.tokens) if token != chosen[i]), len(chosen))
    tokens = chosen[: same + 1]
    room = reply.case.max_tokens - len(tokens)
    if tokens[-1] in stop or not room:
        return tokens
    return tokens + reference.generate(reply.prompt + tokens, room if whole else min(room, _PAST_DIFFERENCE), stop)


class Expected:
    """With a `saved` file the source may be missing, and what neither can say is None."""

    def __init__(
        self, bundle: Bundle, source: LazySource, saved: SavedReference | None = None, save_to: Path | None = None
    ) -> None:
        self._bundle, self.source, self.saved, self._save_to = bundle, source, saved, save_to
        self._learnt: dict[str, Array | Iterable[Array]] = {}

    def digests(self) -> list[str] | None:
        """The hashes of the tensors that the recipe leaves alone, in the order of `untouched_names`."""
        key = f"digests.{key_of(untouched_names(self._bundle), self._bundle.settings.recipe == 'fp16')}"
        text = self._text(key, lambda: " ".join(source_digests(self._bundle, self.source.checkpoint)))
        return None if text is None else text.split()

    def tokenizer(self) -> dict[str, str] | None:
        text = self._text("tokenizer", lambda: json.dumps(tokenizer_hashes(self.source.checkpoint.tokenizer())))
        return None if text is None else json.loads(text)

    def first_token(self, token: int, names: Iterable[str]) -> Tensors | None:
        """Its `logits`, and its K and V by their cache's stage."""
        keys = {name: f"first.{token}.{name}" for name in names}
        if self.saved and all(key in self.saved for key in keys.values()):
            return {name: self.saved[key] for name, key in keys.items()}
        if not self._runs:
            return None
        reference, layers, found = self.source.reference, self._bundle.settings.layer_range, Tensors()
        for layer, output in layer_outputs(reference, reference.embed([token]), Carry([token]), layers):
            found |= {f"layer{layer}.k_cache": output.keys, f"layer{layer}.v_cache": output.values}
        found["logits"] = reference.head(output.hidden)[0]
        self._learnt |= {key: found[name] for name, key in keys.items()}
        return found

    def long_chat(self, tokens: list[int]) -> LongChat:
        """The file's own chat stands for `tokens`, unless it is shorter and the model is at hand."""
        context, saved = len(tokens), self.saved
        if saved and "chat.tokens" in saved and (len(saved["chat.tokens"]) >= context or not self._runs):
            tokens, positions = list(islice(cycle(saved["chat.tokens"].tolist()), context)), saved["chat.positions"]
            return LongChat(tokens, positions[positions < context], lambda *rows: saved.rows("chat.logits", *rows))
        if not self._runs:
            return LongChat(tokens, np.empty(0, int), lambda *_: np.empty(0))
        edge, reference = np.arange(min(_EDGE_ROWS, context)), self.source.reference
        positions = np.unique(np.r_[edge, np.linspace(0, context - 1, _CHAT_ROWS).round(), context - 1 - edge])
        positions = positions.astype(np.int64)
        hidden = reference.hidden([tokens])[0][positions]
        chat = LongChat(tokens, positions, lambda start, stop: reference.head(hidden[start:stop]))
        self._learnt |= {"chat.tokens": np.array(tokens), "chat.positions": positions, "chat.logits": chat.blocks()}
        return chat

    def answer(self, reply: Reply, whole: bool) -> list[int] | None:
        key = f"answer.{key_of(reply.prompt, reply.case.max_tokens)}"
        if self.saved and key in self.saved:
            return self.saved[key].tolist()
        if self.saved and not (whole and self._runs):
            return None
        stop = self._bundle.manifest.chat.stop
        tokens = reference_answer(self.source.reference, stop, reply, whole or self._save_to is not None)
        self._learnt[key] = np.array(tokens)
        return tokens

    def save(self, logits: SavedReference) -> None:
        if self._save_to:
            logits.copy(self._save_to, self._learnt)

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
    def _runs(self) -> bool:
        return self.saved is None or (find_spec("torch") is not None and self._opens)

    def _text(self, key: str, ask: Callable[[], str]) -> str | None:
        if self.saved and key in self.saved:
            return self.saved[key].tobytes().decode()
        if not self._opens:
            return None
        text = ask()
        self._learnt[key] = np.frombuffer(text.encode(), np.uint8)
        return text
