"""`verify`: one decode step on the reference's KV cache, against the reference's own next-token logits."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from sparkport.models.aux_inputs import AuxInputs
from sparkport.models.reference import LayerOutput, Reference
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.signature import Signature, cache_stages, input_stage, kv_owner
from sparkport.runtime.engine.driver import Pass, run_slice
from sparkport.runtime.engine.head import head_logits
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.engine.teacher_forcing import forced_blocks
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import track
from sparkport.runtime.state.extra_inputs import ExtraInputs
from sparkport.runtime.state.slice_state import SliceState
from sparkport.validate.held_out import added_tokens, held_out_corpus, opened
from sparkport.validate.metrics import snr_db, top_tokens
from sparkport.validate.result import Result
from sparkport.validate.saved_reference import Header, SavedReference, save_reference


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

    arrays: SavedReference
    before_last: Array | None = None
    """The bundle's last layer's output at every position, from which the layers after it go on."""
    tokens: Sequence[int] = ()


def prompt_tokens(bundle: Bundle, reference: Reference, text: Sequence[Path]) -> list[int]:
    """Return tokens to fill the context, and one more for the decode step. A short text is repeated."""
    tokenizer, count = reference.checkpoint.tokenizer(), bundle.settings.context + 1
    return opened(added_tokens(tokenizer), held_out_corpus(text, tokenizer, bundle.spec.vocab, count).tokens, count)


def layer_outputs(
    reference: Reference, hidden: Array, aux: AuxInputs, layers: range
) -> Iterator[tuple[int, LayerOutput]]:
    for layer in track(layers, "Reference layers"):
        [output] = reference.layer(layer, [hidden], [aux])
        hidden = output.hidden
        yield layer, output


def run_reference(bundle: Bundle, reference: Reference, tokens: Sequence[int], path: Path) -> Prompted:
    """Run the reference over the prompt, and write its caches to `path` a layer at a time."""
    layers, aux = bundle.settings.layer_range, AuxInputs(tokens)
    [hidden] = reference.hidden([tokens], layers.start, [aux])

    sharing = _kv_sharing_layers(bundle)

    def results() -> Iterator[Array]:
        nonlocal hidden
        yield hidden[None, -1:]
        if bundle.spec.side:
            yield reference.side_inputs(tokens[-1:])
        for layer, output in layer_outputs(reference, hidden, aux, layers):
            hidden = output.hidden
            yield from (entries[..., :-1, :] for entries in output.rows.values() or (output.keys, output.values))
            if layer in sharing:
                yield np.stack([output.keys[:, -1:], output.values[:, -1:]])
        yield _finish(reference, layers.stop, hidden, aux)

    names, stream = ["x", *["sides"] * bool(bundle.spec.side)], results()
    for layer in layers:
        names += [*_saved_state(bundle, layer), *[f"lent.{layer}"] * (layer in sharing)]
    header = Header(kind="verify", source_sha256=bundle.manifest.source.sha256, layers=bundle.settings.layers, text="")
    save_reference(path, header, {name: islice(stream, 1) for name in [*names, "logits"]})
    return Prompted(SavedReference.of(path, bundle), hidden, tokens)


def verify_step(bundle: Bundle, backend: Backend, prompted: Prompted, reference: Reference | None = None) -> Parity:
    """Compare one decode step with the reference, which also runs whatever comes after the bundle's layers."""
    arrays, settings, slices = prompted.arrays, bundle.settings, bundle.manifest.slices
    step = Step(bundle, bundle.keys["decode"], settings.context, 1)
    if (cached := arrays[next(iter(_saved_state(bundle, settings.layers[0])))].shape[-2]) != settings.context:
        raise SparkportError(
            f"The reference was saved at context {cached}, and the bundle's is {settings.context}. Save it again."
        )
    codes = bundle.to_graph(slices[0], input_stage(settings.layers[0]), arrays["x"])
    extras = _extras(bundle, arrays)
    for part in track(slices, "Running slices"):
        state, graph = SliceState(bundle, part, extras), bundle.graph(part, step.key)
        for layer in part.layer_range:
            state.load({stage: arrays[name] for name, stage in _saved_state(bundle, layer).items()})
        run_slice([latest := Pass(state, step, codes)], partial(backend.run, graph))
        backend.release(graph)
        codes = codes if part.head else latest.output
    if settings.head:
        result = head_logits(bundle, latest.output, codes[0])[0]
    else:
        result = bundle.to_checkpoint(slices[-1], input_stage(settings.layers[1]), codes)[0]
    if settings.head and settings.layers[1] == bundle.spec.layers:
        return _compare(bundle, backend, arrays["logits"], result)
    if reference is None or prompted.before_last is None:
        raise SparkportError("This bundle ends before the model does, so it needs the model. Leave out --reference.")
    if settings.head:  # a head put on early is compared with the reference's at the same depth
        return _compare(bundle, backend, reference.head(prompted.before_last[-1:])[0], result)
    hidden = np.concatenate([prompted.before_last[:-1], result])
    logits = _finish(reference, settings.layers[1], hidden, AuxInputs(prompted.tokens))
    hidden_snr = snr_db(prompted.before_last[-1:], result)
    return _compare(bundle, backend, arrays["logits"], logits).replace(hidden_snr_db=hidden_snr)


def verify_saved(bundle: Bundle, backend: Backend, saved: SavedReference) -> Parity:
    """Compare the bundle with a saved reference.

    A file that `eval` saved holds no cache, so the bundle fills its own over the file's first window.
    """
    if saved.header.kind == "verify":
        return verify_step(bundle, backend, Prompted(saved))
    tokens = saved.windows[0].tolist()
    [(_, _, logits)] = deque(forced_blocks(bundle, backend, [tokens]), 1)
    parity = _compare(bundle, backend, saved.logits(0, len(tokens) - 1, len(tokens))[0], logits[-1])
    return parity.replace(context=len(tokens) - 1, cache_from="bundle")


def _saved_state(bundle: Bundle, layer: int) -> dict[str, str]:
    """Return the names under which a saved reference has what a layer's state is made from, and their stages."""
    if bundle.spec.recurrent(layer):
        rows = Signature(bundle.geometry, range(layer, layer + 1)).ports("rows")
        return {f"rows.{port.stage}": port.stage for port in rows}
    return dict(zip((f"keys.{layer}", f"values.{layer}"), cache_stages(bundle.spec, layer), strict=True))


def _kv_sharing_layers(bundle: Bundle) -> list[int]:
    """Return the layers that read the K and V of a layer before the bundle's first."""
    layers = bundle.settings.layer_range
    return [layer for layer in layers if kv_owner(bundle.spec, layer) not in layers]


def _extras(bundle: Bundle, arrays: SavedReference) -> ExtraInputs:
    extras, position = ExtraInputs(), bundle.settings.context
    if bundle.spec.side:
        extras.put_sides(position, arrays["sides"])
    for layer in _kv_sharing_layers(bundle):
        for stage, entries in zip(cache_stages(bundle.spec, layer), arrays[f"lent.{layer}"], strict=True):
            extras.put(stage, position, entries)
    return extras


def _finish(reference: Reference, start: int, hidden: Array, aux: AuxInputs) -> Array:
    for _, output in layer_outputs(reference, hidden, aux, range(start, reference.checkpoint.spec.layers)):
        hidden = output.hidden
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
