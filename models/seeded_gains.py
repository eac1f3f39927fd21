"""Seeded gains are drawn around 1, which is not where every family's lie."""

from dataclasses import replace

from sparkport.models.locator import Located
from sparkport.runtime.bundle.spec import Spec


def plausible(name: str, seeded: Located, spec: Spec) -> Located:
    """Adjust a random tensor so that the model behaves like a trained one.

    Gains come to about 1, and K's make up for an unusual scale of the scores.
    """
    if name.endswith(".decay_bias.weight"):  # or a state would forget everything within a token or two
        (bias,) = seeded.tensors
        return replace(
            seeded, tensors=[replace(bias, read=lambda rows: (bias.read(rows) * 20 - 25).astype(bias.dtype))]
        )
    if not name.endswith("norm.weight"):
        return seeded
    scale = 1.0
    if name.endswith(".k_norm.weight") and spec.score_scale:
        scale = seeded.shape[0] ** -0.5 / spec.score_scale
    (tensor,), offset = seeded.tensors, float(spec.norm_offset)
    moved = replace(tensor, read=lambda rows: (tensor.read(rows) * scale - offset).astype(tensor.dtype))
    return replace(seeded, tensors=[moved])
