"""What the source model says: asked of the model itself, or read from a file that an earlier gate saved."""

from collections.abc import Iterator
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from sparkport.export.weights import CheckpointWeights, head_names
from sparkport.models.reference import Reference
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.files import key_of
from sparkport.validate.gate.chat import Reply
from sparkport.validate.saved_reference import SavedReference, save_reference
from sparkport.validate.source import LazySource

# Enough of the fp32 model's own text to show how it goes on, where the bundle is right anyway.
_PAST_DIFFERENCE = 24


def digest(tensor: Array) -> str:
    return sha256(np.ascontiguousarray(tensor).view(np.uint8).data).hexdigest()


def reference_answer(reference: Reference, stop: tuple[int, ...], reply: Reply, whole: bool) -> list[int]:
    """One pass over the reply finds how far the fp32 model would have said the same; it generates only from there."""
    hidden = reference.hidden([reply.prompt + reply.tokens[:-1]])[0][-len(reply.tokens) :]
    chosen = reference.head(hidden).argmax(-1).tolist()
    same = next((i for i, token in enumerate(reply.tokens) if token != chosen[i]), len(chosen))
    tokens = chosen[: same + 1]
    room = reply.case.max_tokens - len(tokens)
    if tokens[-1] in stop or not room:
        return tokens
    return tokens + reference.generate(reply.prompt + tokens, room if whole else min(room, _PAST_DIFFERENCE), stop)


class Expected:
    def __init__(
        self, bundle: Bundle, source: LazySource, saved: SavedReference | None = None, save_to: Path | None = None
    ) -> None:
        self._bundle, self._source, self.saved, self._save_to = bundle, source, saved, save_to
        self._learnt: Tensors = {}

    def require(self) -> None:
        """Refuse before long work if the source is needed and missing."""
        if self.saved is None:
            self._source.reference  # noqa: B018
        elif self._digests_key not in self.saved:
            self._source.checkpoint  # noqa: B018

    def digests(self) -> list[str]:
        """The hashes of the tensors that the recipe leaves alone, in the order of `untouched_names`."""
        if self.saved and self._digests_key in self.saved:
            return self.saved[self._digests_key].tobytes().decode().split()
        found = list(self._source_digests())
        self._learnt[self._digests_key] = np.frombuffer(" ".join(found).encode(), np.uint8)
        return found

    def answer(self, reply: Reply, whole: bool) -> list[int] | None:
        key = f"answer.{key_of(reply.prompt, reply.case.max_tokens)}"
        if self.saved and key in self.saved:
            return self.saved[key].tolist()
        if self.saved and not (whole and find_spec("torch")):
            return None
        stop = self._bundle.manifest.chat.stop
        tokens = reference_answer(self._source.reference, stop, reply, whole or self._save_to is not None)
        self._learnt[key] = np.array(tokens)
        return tokens

    def save(self, logits: SavedReference) -> None:
        if self._save_to:
            save_reference(self._save_to, logits.header, {name: logits[name] for name in logits} | self._learnt)

    @property
    def _digests_key(self) -> str:
        return f"digests.{key_of(untouched_names(self._bundle), self._bundle.settings.recipe == 'fp16')}"

    def _source_digests(self) -> Iterator[str]:
        settings = self._bundle.settings
        weights, table = CheckpointWeights(self._source.checkpoint, settings), sha256()
        for block in weights.embedding_blocks():
            table.update(block.view(np.uint8).data)
        yield table.hexdigest()
        dtype = np.float16 if settings.recipe == "fp16" else np.float32
        for name in untouched_names(self._bundle)[1:]:
            yield digest(weights.tensor(name).astype(dtype))


def untouched_names(bundle: Bundle) -> list[str]:
    """A quantising recipe changes all but the embedding table, a float one only the layout of its weights."""
    spec, settings = bundle.spec, bundle.settings
    weights = [*(name for layer in settings.layer_range for name in spec.layer_shapes(layer)), *head_names(spec)]
    return ["embedding.weight", *([] if settings.kv_bits else weights)]
