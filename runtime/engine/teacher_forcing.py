"""Teacher forcing: known sequences through a bundle slice by slice, so that a back end loads each graph once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.engine.driver import Pass, run_slice
from sparkport.runtime.engine.head import head_logits
from sparkport.runtime.engine.steps import Step, plan_steps
from sparkport.runtime.legacy.opening import Opener, Opening
from sparkport.runtime.progress import track
from sparkport.runtime.state.extra_inputs import ExtraInputs
from sparkport.runtime.state.slice_state import SliceState

Schedule = Callable[[Bundle, int, int], list[Step]]
"""A function that cuts a run of tokens into steps, given a bundle, the first position and the count."""
Watch = Callable[[Slice, int, Step, Tensors], None]
"""A callback for the outputs of each slice of layers, which also gets the number of the sequence and the step."""
Run = Callable[[Step, list[Tensors]], list[Tensors]]

# Bounds the caches and logits in memory, and the size of a job on a device.
_BATCH_BYTES = 1 << 27
_JOB_BYTES = 1 << 29


def one_graph(bundle: Bundle, start: int, count: int) -> list[Step]:
    """Plan steps of one width, since loading a second graph for the last few tokens costs more than the padding."""
    steps = plan_steps(bundle, start, count)
    keys = [key for key in bundle.keys.values() if steps and key.tokens == steps[0].width]
    return plan_steps(bundle, start, count, keys=keys)


def forced_logits(
    bundle: Bundle, backend: Backend, sequences: Sequence[Sequence[int]], schedule: Schedule = one_graph
) -> list[Array]:
    """Return float32 logits [tokens, vocab] for each sequence."""
    results = [np.empty((len(tokens), bundle.spec.vocab), np.float32) for tokens in sequences]
    for i, start, logits in forced_blocks(bundle, backend, sequences, schedule):
        results[i][start : start + len(logits)] = logits
    return results


def forced_blocks(
    bundle: Bundle,
    backend: Backend,
    sequences: Sequence[Sequence[int]],
    schedule: Schedule = one_graph,
    watch: Watch = lambda *_: None,
) -> Iterator[tuple[int, int, Array]]:
    """Yield the logits a step at a time: the sequence's number, the first position, and float32 [tokens, vocab]."""
    bundle.require_whole()
    bundle.check_fits(max(map(len, sequences), default=0))
    openings = list(map(Opener(bundle), sequences))
    yield from ((i, 0, np.stack(opening.logits)) for i, opening in enumerate(openings) if opening.tokens)
    *body, head = slices = bundle.manifest.slices
    hidden = {
        i: bundle.to_graph(slices[0], "embedding", bundle.embed(tokens[opening.tokens :]))[None]
        for i, (tokens, opening) in enumerate(zip(sequences, openings, strict=True))
        if len(tokens) > opening.tokens
    }
    starts = {i: (openings[i], ExtraInputs().put_tokens(bundle, 0, sequences[i])) for i in hidden}
    for part in track(body, "Slices"):
        for i, step, outputs in _through(bundle, backend, part, hidden, starts, schedule):
            watch(part, i, step, outputs)
            rows = hidden[i][:, step.start - openings[i].tokens :][:, : step.count]
            rows[...] = outputs["hidden"][:, : rows.shape[1]]
    for i, step, outputs in _through(bundle, backend, head, hidden, starts, schedule):
        x = hidden[i][0, step.start - openings[i].tokens :][: step.count]
        yield i, step.start, head_logits(bundle, outputs["logits"][: len(x)], x)


def walk(
    states: Sequence[SliceState], steps: Sequence[Step], inputs: Sequence[Array], run: Run
) -> Iterator[tuple[int, Step, Tensors]]:
    """Run several inputs [1, tokens, hidden] through a slice's steps, and yield each one's number, step and outputs."""
    for step in steps:
        at = step.start - steps[0].start
        rows = {i: x[:, at : at + step.count] for i, x in enumerate(inputs) if x.shape[1] > at}
        passes = {i: Pass(states[i], step, x) for i, x in rows.items()}
        for (i, each), outputs in zip(passes.items(), run_slice([*passes.values()], partial(run, step)), strict=True):
            each.accept(range(each.count))
            yield i, step, outputs


def _through(
    bundle: Bundle,
    backend: Backend,
    part: Slice,
    inputs: dict[int, Array],
    starts: dict[int, tuple[Opening, ExtraInputs]],
    schedule: Schedule,
) -> Iterator[tuple[int, Step, Tensors]]:
    width = bundle.spec.vocab if part.head else bundle.spec.hidden
    each = 2 * bundle.geometry.kv_bytes(part.layer_range)["hybrid"] + 4 * width * (bundle.settings.chunk or 1)
    size = max(1, (_BATCH_BYTES if backend.interactive else _JOB_BYTES) // each)

    def run(step: Step, batch: list[Tensors]) -> list[Tensors]:
        return backend.run(bundle.graph(part, step.key), batch)

    try:
        for origin in sorted({opening.tokens for opening, _ in starts.values()}):
            alike = [i for i in inputs if starts[i][0].tokens == origin]
            steps = schedule(bundle, origin, max(inputs[i].shape[1] for i in alike))
            for batch in (alike[at : at + size] for at in range(0, len(alike), size)):
                states = [SliceState(bundle, part, starts[i][1]).load(starts[i][0].entries) for i in batch]
                stop = origin + max(inputs[i].shape[1] for i in batch)
                needed = [step for step in steps if step.start < stop]
                for number, step, outputs in walk(states, needed, [inputs[i] for i in batch], run):
                    yield batch[number], step, outputs
    finally:
        for graph in bundle.graphs(part):
            backend.release(graph)
