"""`eval`: teacher-forced windows of held-out text, against the fp32 reference's logits."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import numpy as np

from sparkport.calibration.data.corpus import find_passages
from sparkport.models.reference import Reference
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.teacher_forcing import Schedule, forced_blocks
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import cache_entry, key_of
from sparkport.validate.clipping import ClipCounter
from sparkport.validate.held_out import HeldOut, calibration_passages
from sparkport.validate.result import Result
from sparkport.validate.saved_reference import BLOCK_ROWS, Arrays, Header, SavedReference, save_reference
from sparkport.validate.schedules import named_graph, onwards
from sparkport.validate.scores import Evaluation, score_blocks
from sparkport.validate.source import LazySource

Run = Callable[[Bundle, Backend, list[list[int]], Schedule], Iterator[tuple[int, int, Array]]]

CACHED_LOGITS_BYTES = 2 << 30
"""Beyond this the cache keeps the head's inputs, and the reference's head runs again for each block."""
_REFERENCE_TOKENS = 2048
_WORST_STAGES = 5


def reference_logits(bundle: Bundle, source: LazySource, text: HeldOut) -> SavedReference:
    """Return the reference's logits on the text, from the cache if they are there."""
    header = Header(
        kind="eval",
        source_sha256=bundle.manifest.source.sha256,
        layers=bundle.settings.layers,
        text=text.name,
        passages=text.passages,
        position=text.position,
        unscored=text.unscored,
    )
    windows = np.array(text.windows, np.int64)
    whole = 4 * windows[:, text.unscored :].size * bundle.spec.vocab <= CACHED_LOGITS_BYTES
    head = None if whole else source.reference.head
    cached = not source.requested.trust_remote_code  # a checkpoint's own code can change under the same hash
    path = cache_entry("references", key_of(header, text.windows, cached, whole, _versions()) + ".safetensors")
    if cached and path.exists():
        with suppress(SparkportError):  # a damaged entry is made again
            return SavedReference.of(path, bundle, head)
    states = _final_states(source.reference, text.windows)

    def blocks() -> Iterator[Array]:
        hidden = next(states)[text.unscored :]
        for rows in np.split(hidden, range(BLOCK_ROWS, len(hidden), BLOCK_ROWS)):
            yield source.reference.head(rows) if whole else rows

    arrays: Arrays = {f"{'logits' if whole else 'hidden'}.{i}": blocks() for i in range(len(windows))}
    save_reference(path, header, {"windows": windows, **arrays})
    return SavedReference.of(path, bundle, head)


def window_logits(bundle: Bundle, source: LazySource, windows: list[list[int]], name: str) -> SavedReference:
    return reference_logits(bundle, source, HeldOut(name, windows))


def score_windows(
    bundle: Bundle,
    backend: Backend,
    saved: SavedReference,
    windows: int | None = None,
    graph: str | None = None,
    run: Run = forced_blocks,
) -> Evaluation:
    """Score the first `windows` through the graphs of one name: by default those that read a prompt."""
    tokens, passages = saved.windows[:windows], calibration_passages(bundle)
    key = named_graph(bundle, graph, tokens.shape[1])
    shared = passages.intersection(saved.header.passages) | find_passages(tokens.ravel().tolist(), passages)
    counter = ClipCounter(backend, bundle) if bundle.settings.kv_bits else None
    schedule = onwards(bundle, key, saved.header.position, tokens.shape[1])
    blocks = run(bundle, counter or backend, tokens.tolist(), schedule)
    result = score_blocks(saved, blocks, Result.origin(bundle, backend.device))
    # One passage alone may be boilerplate.
    result = result.replace(graph=key.name, calibration_text=len(shared) >= min(2, len(passages)) > 0)
    if counter is None:
        return result
    return result.replace(
        clipped=counter.clipped.total(),
        clipped_of=counter.values,
        clipped_in="stages" if counter.sees_every_stage else "graph outputs",
        clipped_stages=dict(counter.clipped.most_common(_WORST_STAGES)),
    )


def _final_states(reference: Reference, windows: list[list[int]]) -> Iterator[Array]:
    """Yield each window's input to the head. Several run at once, since each call reads a large model's layers anew."""
    together = max(1, _REFERENCE_TOKENS // len(windows[0]))
    for at in range(0, len(windows), together):
        yield from reference.hidden(windows[at : at + together])


def _versions() -> list[str]:
    try:
        return [version(package) for package in ("torch", "transformers", "sparkport")]
    except PackageNotFoundError:
        return []
