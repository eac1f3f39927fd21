"""`eval`: teacher-forced windows of held-out text, against the fp32 reference's logits."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np

from sparkport.calibration.data.corpus import find_passages
from sparkport.calibration.data.windows import after
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import cache_entry, key_of
from sparkport.runtime.generate.teacher_forcing import forced_logits
from sparkport.runtime.progress import note
from sparkport.validate.clipping import ClipCounter
from sparkport.validate.metrics import decibels, score_tokens
from sparkport.validate.parity import held_out_corpus
from sparkport.validate.result import Result
from sparkport.validate.saved_reference import Header, SavedReference, save_reference
from sparkport.validate.source import LazySource

WINDOWS = 8
WINDOW_TOKENS = 256
_WORST_STAGES = 5


class Evaluation(Result):
    text: str
    calibration_text: bool
    windows: int
    window_tokens: int
    tokens: int
    kl: float
    kl_stderr: float
    kl_p99: float
    top1: float
    ppl: float
    reference_ppl: float
    ppl_ratio: float
    snr_db: float
    clipped: int | None = None
    clipped_of: int | None = None
    clipped_in: str | None = None
    clipped_stages: dict[str, int] = {}
    failure: str | None = None
    """The limit that was missed, if any."""


def reference_logits(
    bundle: Bundle,
    source: LazySource,
    text: Sequence[Path] = (),
    windows: int | None = None,
    window_tokens: int | None = None,
) -> SavedReference:
    """The reference's logits on the text, from the cache if they are there."""
    bundle.require_whole()
    length = window_tokens or min(WINDOW_TOKENS, bundle.settings.context)
    bundle.check_fits(length, "A window")
    corpus = held_out_corpus(text, bundle.tokenizer, bundle.spec.vocab, (windows or WINDOWS) * length)
    cut = _windows(bundle, corpus.tokens, windows, length, spread=not text)
    seen = tuple(sorted(find_passages(corpus.tokens, _passages(bundle))))
    return window_logits(bundle, source, cut, corpus.name, seen)


def window_logits(
    bundle: Bundle, source: LazySource, cut: list[list[int]], text: str, seen: tuple[str, ...] = ()
) -> SavedReference:
    sha256, layers = bundle.manifest.source.sha256, bundle.settings.layers
    header = Header(kind="eval", source_sha256=sha256, layers=layers, text=text, passages=seen)
    cached = not source.given.trust_remote_code  # a checkpoint's own code can change under the same hash
    path = cache_entry("references", key_of(header, cut, cached, _versions()) + ".safetensors")
    if cached and path.exists():
        with suppress(SparkportError):  # a damaged entry is made again
            return SavedReference(path, bundle)
    reference = source.reference
    logits = {f"logits.{i}": reference.head(hidden) for i, hidden in enumerate(reference.hidden(cut))}
    save_reference(path, header, logits | {"windows": np.array(cut)})
    return SavedReference(path, bundle)


def score_windows(bundle: Bundle, backend: Backend, saved: SavedReference, windows: int | None = None) -> Evaluation:
    if saved.header.kind != "eval":
        raise SparkportError(f"{saved.path} was saved by `verify` and has one token. Save one with `eval`.")
    cut = saved["windows"][:windows]
    passages = _passages(bundle)
    shared = passages.intersection(saved.header.passages) | find_passages(cut[:, 1:].ravel().tolist(), passages)
    calibration_text = len(shared) >= min(2, len(passages)) > 0  # one passage alone may be boilerplate
    if calibration_text:
        note("Warning: this is the calibration text, so the figures flatter the bundle. Evaluate on other text.")
    counter = ClipCounter(backend, bundle) if bundle.settings.kv_bits else None
    scores = [
        score_tokens(saved[f"logits.{i}"][1:], logits[1:], cut[i, 2:])
        for i, logits in enumerate(forced_logits(bundle, counter or backend, cut.tolist()))
    ]
    kl = np.concatenate([score.kl for score in scores])
    # Tokens of one window are alike, so the error is taken over windows where there are several.
    units = np.array([score.kl.mean() for score in scores]) if len(scores) > 1 else kl
    loss = float(np.concatenate([score.loss for score in scores]).mean())
    reference_loss = float(np.concatenate([score.reference_loss for score in scores]).mean())
    result = Evaluation(
        **Result.origin(bundle, backend.device),
        text=saved.header.text,
        calibration_text=calibration_text,
        windows=len(cut),
        window_tokens=cut.shape[1],
        tokens=len(kl),
        kl=float(kl.mean()),
        kl_stderr=float(units.std(ddof=1) / np.sqrt(len(units))),
        kl_p99=float(np.percentile(kl, 99)),
        top1=float(np.concatenate([score.agree for score in scores]).mean()),
        ppl=float(np.exp(loss)),
        reference_ppl=float(np.exp(reference_loss)),
        ppl_ratio=float(np.exp(loss - reference_loss)),
        snr_db=decibels(sum(score.signal for score in scores), sum(score.noise for score in scores)),
    )
    if counter is None:
        return result
    return result.replace(
        clipped=counter.clipped.total(),
        clipped_of=counter.values,
        clipped_in="stages" if counter.sees_every_stage else "graph outputs",
        clipped_stages=dict(counter.clipped.most_common(_WORST_STAGES)),
    )


def _windows(bundle: Bundle, tokens: list[int], count: int | None, length: int, spread: bool) -> list[list[int]]:
    """From the start of a user's text; `spread` over the built-in one, to meet each of its kinds."""
    first = bundle.first_token
    lead = [] if first is None else [first]
    size = length - len(lead)
    available = len(tokens) // size if length > 2 else 0
    if not available:
        raise SparkportError(
            f"A window of {length} tokens (at least 3) does not fit a text of {len(tokens)}. "
            "Pass a longer text, or change --window-tokens."
        )
    if count and available < count:
        note(f"The text fills {available} of the {count} windows asked for.")
    count = min(count or WINDOWS, available)
    stride = available // count * size if spread else size
    return [lead + after(first, tokens[i * stride : i * stride + size]) for i in range(count)]


def _passages(bundle: Bundle) -> set[str]:
    return set(bundle.manifest.calibration.passages if bundle.manifest.calibration else ())


def _versions() -> list[str]:
    try:
        return [version(package) for package in ("torch", "transformers", "sparkport")]
    except PackageNotFoundError:
        return []
