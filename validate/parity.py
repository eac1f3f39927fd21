"""`verify`: one decode step on the reference's KV cache, against the reference's own next-token logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from sparkport.calibration.data.corpus import Corpus, load_corpus
from sparkport.models.reference import Reference
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.state import SliceState, Step
from sparkport.runtime.generate.teacher_forcing import forced_logits
from sparkport.runtime.generate.tokenizer import Tokenizer
from sparkport.runtime.progress import track
from sparkport.validate.metrics import snr_db, top_tokens
from sparkport.validate.result import Result
from sparkport.validate.saved_reference import Header, SavedReference, save_reference

HELD_OUT_TEXTS = Path(__file__).with_name("texts")


class Parity(Result):
    layers: tuple[int, int]
    context: int
    cache_layout: str
    gelu_mode: str
    cache_from: str
    logits_snr_db: float
    hidden_snr_db: float | None = None
    max_abs_diff: float
    ref_top1: int
    export_top1: int
    top1_agree: bool
    top5_agree: bool
    kv_bytes: dict[str, int]
    failure: str | None = None
    """The limit that was missed, if any."""


@dataclass(frozen=True)
class Prompted:
    """The reference after a prompt: the step's input `x`, each layer's `keys` and `values`, and the `logits`."""

    arrays: Tensors | SavedReference
    before_last: Array | None = None
    """The bundle's last layer's output at every position, from which the layers after it go on."""


def held_out_corpus(paths: Sequence[Path], tokenizer: Tokenizer | None, vocab: int, tokens: int) -> Corpus:
    return load_corpus(paths, tokenizer, vocab, tokens, HELD_OUT_TEXTS)


def prompt_tokens(bundle: Bundle, reference: Reference, text: Sequence[Path]) -> list[int]:
    """The context's tokens and the one that is stepped. A short text is repeated."""
    checkpoint, count = reference.checkpoint, bundle.settings.context + 1
    tokens = held_out_corpus(text, checkpoint.tokenizer(), bundle.spec.vocab, count).tokens
    first = [] if checkpoint.first_token is None or tokens[0] == checkpoint.first_token else [checkpoint.first_token]
    return first + list(islice(cycle(tokens), count - len(first)))


def run_reference(bundle: Bundle, reference: Reference, tokens: Sequence[int]) -> Prompted:
    start, stop = bundle.settings.layers
    [hidden] = reference.hidden([tokens], start)
    arrays = {"x": hidden[None, -1:].copy()}
    for layer in track(range(start, stop), "Reference layers"):
        [output] = reference.layer(layer, [hidden])
        arrays |= {f"keys.{layer}": output.keys[:, :-1], f"values.{layer}": output.values[:, :-1]}
        hidden = output.hidden
    return Prompted(arrays | {"logits": _finish(reference, stop, hidden)}, hidden)


def save_prompted(path: Path, bundle: Bundle, prompted: Prompted) -> None:
    assert isinstance(prompted.arrays, dict)
    if not bundle.settings.head or bundle.settings.layers[1] < bundle.spec.layers:
        raise SparkportError(
            "A bundle that ends before the head needs the model for the rest. Leave out --save-reference."
        )
    header = Header(kind="verify", source_sha256=bundle.manifest.source.sha256, layers=bundle.settings.layers, text="")
    save_reference(path, header, prompted.arrays)


def verify_step(bundle: Bundle, backend: Backend, prompted: Prompted, reference: Reference | None = None) -> Parity:
    """`reference` runs whatever comes after the bundle's layers."""
    arrays, settings, slices = prompted.arrays, bundle.settings, bundle.manifest.slices
    step = Step(bundle, bundle.keys["decode"], settings.context, 1)
    if (cached := arrays[f"keys.{settings.layers[0]}"].shape[1]) != settings.context:
        raise SparkportError(
            f"The reference was saved at context {cached}, and the bundle's is {settings.context}. Save it again."
        )
    codes = bundle.to_graph(slices[0], slices[0].graphs["decode"].inputs["x"].stage, arrays["x"])
    for part in track(slices, "Running slices"):
        state, graph = SliceState(bundle, part), bundle.graph(part, bundle.keys["decode"])
        for layer in part.layer_range:
            state.load(layer, arrays[f"keys.{layer}"], arrays[f"values.{layer}"])
        name = "logits" if part.head else "hidden"
        codes = backend.run(graph, [state.feeds(step, codes)])[0][name]
        backend.release(graph)
    result = bundle.to_checkpoint(slices[-1], slices[-1].graphs["decode"].outputs[name].stage, codes)[0]
    if settings.head and settings.layers[1] == bundle.spec.layers:
        return _compare(bundle, backend, arrays["logits"], result)
    if reference is None or prompted.before_last is None:
        raise SparkportError("This bundle ends before the model does, so it needs the model. Leave out --reference.")
    if settings.head:  # a head put on early is compared with the reference's at the same depth
        return _compare(bundle, backend, reference.head(prompted.before_last[-1:])[0], result)
    logits = _finish(reference, settings.layers[1], np.concatenate([prompted.before_last[:-1], result]))
    hidden_snr = snr_db(prompted.before_last[-1:], result)
    return _compare(bundle, backend, arrays["logits"], logits).replace(hidden_snr_db=hidden_snr)


def verify_saved(bundle: Bundle, backend: Backend, saved: SavedReference) -> Parity:
    """A file that `eval` saved holds no cache, so the bundle fills its own over the file's first window."""
    if saved.header.kind == "verify":
        return verify_step(bundle, backend, Prompted(saved))
    tokens = saved["windows"][0].tolist()
    [logits] = forced_logits(bundle, backend, [tokens])
    parity = _compare(bundle, backend, saved["logits.0"][-1], logits[-1])
    return parity.replace(context=len(tokens) - 1, cache_from="bundle")


def _finish(reference: Reference, start: int, hidden: Array) -> Array:
    for layer in track(range(start, reference.checkpoint.spec.layers), "Reference layers after the slice"):
        hidden = reference.layer(layer, [hidden])[0].hidden
    return reference.head(hidden[-1:])[0]


def _compare(bundle: Bundle, backend: Backend, reference: Array, logits: Array) -> Parity:
    settings, expected, found = bundle.settings, top_tokens(reference, 5), top_tokens(logits, 5)
    return Parity(
        **Result.origin(bundle, backend.device),
        layers=settings.layers,
        context=settings.context,
        cache_layout=settings.cache_layout,
        gelu_mode=settings.gelu,
        cache_from="reference",
        logits_snr_db=snr_db(reference, logits),
        max_abs_diff=float(np.abs(reference - logits).max()),
        ref_top1=expected[0],
        export_top1=found[0],
        top1_agree=expected[0] == found[0],
        top5_agree=expected == found,
        kv_bytes=bundle.geometry.kv_bytes(settings.layer_range),
    )
