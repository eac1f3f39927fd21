"""Teacher forcing: known sequences through a bundle slice by slice, so that a back end loads each graph once."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.generate.state import SliceState, Step, plan_steps
from sparkport.runtime.progress import track

Run = Callable[[Step, list[Tensors]], list[Tensors]]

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
        for graph in bundle.graphs(part):
            backend.release(graph)


def walk(
    bundle: Bundle, part: Slice, steps: Sequence[Step], inputs: Sequence[Array], run: Run
) -> Iterator[tuple[int, int, Tensors]]:
    """Take input codes [1, tokens, hidden] through a slice's steps side by side, each with a cache of its own.

    Gives the input's number, its tokens in the step, and the step's outputs.
    """
    states = [SliceState(bundle, part) for _ in inputs]
    for step in steps:
        at = step.start - steps[0].start
        rows = {i: x[:, at : at + step.count] for i, x in enumerate(inputs) if x.shape[1] > at}
        outputs = run(step, [states[i].feeds(step, x) for i, x in rows.items()])
        for (i, x), produced in zip(rows.items(), outputs, strict=True):
            states[i].store(step, produced, x.shape[1])
            yield i, x.shape[1], produced


def _run_batch(bundle: Bundle, backend: Backend, part: Slice, inputs: Sequence[Array], width: int) -> Iterator[Array]:
    steps = plan_steps(bundle, int(bundle.manifest.first_token is not None), max(x.shape[1] for x in inputs))
    # One graph for all steps: loading a second costs more than the padding.
    steps = [Step(bundle, steps[0].key, step.start, step.count) for step in steps]
    results = [[np.empty((1, 0, width), x.dtype)] for x in inputs]
    for i, count, produced in walk(
        bundle, part, steps, inputs, lambda step, batch: backend.run(bundle.graph(part, step.key), batch)
    ):
        results[i].append((produced["logits"][None] if part.head else produced["hidden"])[:, :count])
    return (np.concatenate(pieces, axis=1) for pieces in results)
