"""A layer's stages over a run of positions, in the checkpoint's basis and the reference's layouts.

Positions are always the last axis but one: [positions, width], or [heads, positions, size]. Scores and
probabilities have one key for each position from 0, and a score that the model does not look at is 0.
"""

import numpy as np

from sparkport.export.description import Description, Stage
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.spec import Spec

Trace = dict[str, Array]


def kind_of(stage: str) -> str:
    """Return `q_rope` for `layer3.q_rope`."""
    return stage.rpartition(".")[2]


def stage_shape(stage: Stage, positions: int) -> tuple[int, ...]:
    return (stage.heads, positions, -1) if stage.heads else (positions, -1)


def last_rows(trace: Trace, count: int) -> Trace:
    return {stage: values[..., -count:, :] for stage, values in trace.items()}


def with_copies(stages: Description, trace: Trace) -> Trace:
    """Add the stages that a graph has only to change a basis or an encoding, where the trace lacks them."""
    copies = {}
    for stage in stages.values():
        if stage.copy_of in trace:
            values = copies[stage.name] = trace[stage.copy_of]
            if stage.heads and values.ndim == 2:
                copies[stage.name] = values.reshape(len(values), stage.heads, -1).transpose(1, 0, 2)
    return copies | trace


def seen_scores(spec: Spec, layer: int, scores: Array, start: int = 0) -> Array:
    """Zero the scores that the model does not look at, by its own rule, since the host's mask is under test."""
    keys = np.arange(scores.shape[-1])
    age = np.arange(start, start + scores.shape[-2])[:, None] - keys
    window = spec.window if spec.kinds[layer] == "sw" else None
    return np.where((age >= 0) & (age < (window or len(keys))), scores, np.float32(0))
