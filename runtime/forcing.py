"""Teacher forcing: known sequences through a bundle slice by slice, so that a back end loads each graph once."""

from collections.abc import Iterator, Sequence

import numpy as np

from runtime.backends.base import Backend
from runtime.bundle import Bundle
from runtime.encoding import Array
from runtime.manifest import Role, Slice
from runtime.progress import track
from runtime.state import SliceState, Step, plan_steps

# Bounds the caches and logits in memory, and the size of a job on a device.
_BATCH_BYTES = 1 << 29


def forced_logits(bundle: Bundle, backend: Backend, sequences: Sequence[Sequence[int]]) -> Iterator[Array]:
    """For each sequence, float32 [tokens, vocab]. A fixed first token must be in front already."""
    bundle.require_whole()
    fixed = int(bundle.manifest.first_token is not None)
    for tokens in sequences:
        bundle.check_fits(len(tokens))
        assert list(tokens) == bundle.with_first_token(tokens)
    *body, head = bundle.manifest.slices
    first = bundle.manifest.slices[0]
    hidden = [bundle.to_graph(first, "embedding", bundle.embed(tokens[fixed:]))[None] for tokens in sequences]
    for part in track(body, "Slices"):
        hidden = list(run_slice(bundle, backend, part, hidden))
    for codes in run_slice(bundle, backend, head, hidden):
        logits = bundle.to_checkpoint(head, "logits", codes[0])
        yield np.concatenate([bundle.table(head, "first_logits")[None], logits]) if fixed else logits


def run_slice(bundle: Bundle, backend: Backend, part: Slice, inputs: Sequence[Array]) -> Iterator[Array]:
    """The codes [1, tokens, hidden or vocab] that a slice gives for each sequence's input codes [1, tokens, hidden]."""
    width = bundle.spec.vocab if part.head else bundle.spec.hidden
    each = 2 * bundle.geometry.kv_bytes(part.layer_range)["hybrid"] + 4 * width * max(x.shape[1] for x in inputs)
    batch = max(1, _BATCH_BYTES // max(1, each))
    try:
        for at in range(0, len(inputs), batch):
            yield from _run_batch(bundle, backend, part, inputs[at : at + batch], width)
    finally:
        for role in part.graphs:
            backend.release(bundle.graph(part, role))


def _run_batch(bundle: Bundle, backend: Backend, part: Slice, inputs: Sequence[Array], width: int) -> Iterator[Array]:
    origin = int(bundle.manifest.first_token is not None)
    states = [SliceState(bundle, part) for _ in inputs]
    results: list[list[Array]] = [[] for _ in inputs]
    steps = plan_steps(bundle, origin, max(x.shape[1] for x in inputs))
    # One graph for all steps: loading a second costs more than the padding.
    role: Role = steps[0][0] if steps else "decode"
    for _, start, count in steps:
        step = Step(bundle, role, start, count)
        rows = {i: x[:, start - origin :][:, :count] for i, x in enumerate(inputs) if x.shape[1] > start - origin}
        outputs = backend.run(bundle.graph(part, role), [states[i].feeds(step, x) for i, x in rows.items()])
        for (i, x), produced in zip(rows.items(), outputs, strict=True):
            states[i].store(step, produced, x.shape[1])
            results[i].append((produced["logits"][None] if part.head else produced["hidden"])[:, : x.shape[1]])
    for x, pieces in zip(inputs, results, strict=True):
        yield np.concatenate(pieces, axis=1) if pieces else np.empty((1, 0, width), x.dtype)
