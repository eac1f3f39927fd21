"""Score a 4-bit head's best candidates again, exactly. The others are too unlikely for their error to matter."""

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array

CANDIDATES = 64


def head_logits(bundle: Bundle, codes: Array, x: Array) -> Array:
    """float32 [rows, vocab], from the head's output and its input [rows, hidden], both as codes."""
    logits, spec, head = bundle.logits(codes), bundle.spec, bundle.manifest.slices[-1]
    if bundle.manifest.head_table is None or not len(codes):
        return logits
    h = bundle.to_checkpoint(head, head.graphs["decode"].inputs["x"].stage, x)
    h *= bundle.table(head, "head_gain") / np.sqrt(np.mean(h**2, axis=-1, keepdims=True) + np.float32(spec.eps))
    for row, normed in zip(logits, h, strict=True):
        best = np.argpartition(row, -min(CANDIDATES, spec.vocab))[-CANDIDATES:]
        row[best] = bundle.capped(bundle.rows(bundle.manifest.head_table, best, spec.hidden) @ normed)
    return logits
