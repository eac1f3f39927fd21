"""Measure how a finished bundle's weights err on a few opening tokens, and store that for the runtime."""

import tempfile
from pathlib import Path

import numpy as np

from sparkport.calibration.data.samples import TextSamples
from sparkport.calibration.data.spool import Spool
from sparkport.calibration.data.windows import Windows
from sparkport.export.graph import head_pieces
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.bundle import Bundle, add_to_manifest
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.engine.anchors import FILE
from sparkport.runtime.engine.opening import Opener

# The usual first token is a special one, and errs unlike these.
_TEXTS = ("The", " that", " people", "ing", "-", " (", "1", "\n", "中")


def add_anchors(bundle: Bundle, weights: Weights) -> None:
    first, tokenizer = bundle.manifest.first_token, bundle.tokenizer
    if first is None or tokenizer is None or not bundle.manifest.whole:
        return
    tokens = {first, *(token for text in _TEXTS for token in tokenizer.encode(text)[:1] if token < bundle.spec.vocab)}
    Opener(bundle).anchors_from(_exact(bundle, weights, sorted(tokens))).save(bundle.folder / FILE)
    add_to_manifest(bundle.folder, FILE)


def _exact(bundle: Bundle, weights: Weights, tokens: list[int]) -> dict[int, Tensors]:
    """The float model's cache entries and logits for each token at position 0."""
    spec, found = bundle.spec, {token: Tensors() for token in tokens}
    with tempfile.TemporaryDirectory(prefix="sparkport-") as scratch:
        spools = {token: Spool(Path(scratch, str(token))) for token in tokens}
        alone = {t: TextSamples(Windows("", t, [[t]], [], ()), weights, spec, bundle.settings) for t in tokens}
        for token in tokens:
            alone[token].start(spools[token], 0)
        for layer in range(spec.layers):
            plain = weights.layer(layer)
            for token in tokens:
                for name, values in alone[token].enter(spools[token], layer, plain).items():
                    found[token][name.replace("first_", "") + "_cache"] = values
        x = np.concatenate([spools[token]["first", spec.layers][0] for token in tokens])
    x *= weights.tensor("final_norm.weight") / np.sqrt(np.mean(x**2, -1, keepdims=True) + np.float32(spec.eps))
    logits = bundle.capped(np.concatenate([x @ weights.tensor(name) for name in head_pieces(spec)], axis=1))
    return {token: found[token] | {"logits": row} for token, row in zip(tokens, logits, strict=True)}
