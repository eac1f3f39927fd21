"""Turn the head's codes into logits. A 4-bit head's best candidates are scored again, exactly."""

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.signature import input_stage

CANDIDATES = 64


def head_logits(bundle: Bundle, codes: Array, x: Array) -> Array:
    """Return float32 logits [rows, vocab] from the head's output and its input [rows, hidden], both as codes."""
    logits, spec, head = bundle.logits(codes), bundle.spec, bundle.manifest.slices[-1]
    if bundle.manifest.head_table is None or not len(codes):
        return logits
    h = bundle.to_checkpoint(head, input_stage(head.layers[0]), x)
    h *= bundle.table(head, "head_gain") / spec.rms(h)
    for row, normed in zip(logits, h, strict=True):
        best = np.argpartition(row, -min(CANDIDATES, spec.vocab))[-CANDIDATES:]
        row[best] = spec.capped(bundle.rows(bundle.manifest.head_table, best, spec.hidden) @ normed)
    return logits
