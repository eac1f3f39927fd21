"""A draft graph gives each branch of a tree of guesses the logits that the branch gets alone."""

import numpy as np

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import GraphKey
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.validate.gate.checks.graphs import Allowance
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.routing import routed_layers
from sparkport.validate.gate.subjects import BundleSubject
from sparkport.validate.held_out import long_chat
from sparkport.validate.metrics import divergence

_PREFIX = 24


def check(subject: BundleSubject) -> Findings:
    bundle, allowance, problems, figures = subject.bundle, Allowance.alike(subject.limits.max_kl), [], []
    if bundle.spec.hybrid:  # it is given chains, which the other runs of the draft graph cover
        return
    chat = long_chat(bundle)
    for key in (key for key in bundle.keys.values() if key.role == "draft" and key.tokens > 2):
        kl = _divergences(bundle, subject.backend, key, chat)
        figures.append(f"{key.name} KL {kl.mean():.5f}")
        if allowance.first_excess(np.arange(len(kl)), kl):
            problems.append(f"{key.name} is wrong on a tree of guesses: KL {kl.mean():.3g} from each branch alone.")
    if figures:
        yield Check.of("graphs", problems, f"A tree of guesses matches its branches run alone: {'; '.join(figures)}.")


def _divergences(bundle: Bundle, backend: Backend, key: GraphKey, chat: list[int]) -> np.ndarray:
    """Return the KL of each row of a tree from its branch run alone.

    The two branches alternate in the rows, so each row lies after rows that it must not see.
    """
    start = min(_PREFIX, key.context // 2)
    count = min(key.tokens, key.context - start)
    prefix, rows = chat[:start], chat[start : start + count]
    branches = [[0, *range(first, count, 2)] for first in (1, 2)]

    def logits(sequences: list[list[int]], parents: list[int] | None) -> list[np.ndarray]:
        def schedule(bundle: Bundle, origin: int, _: int) -> list[Step]:
            steps = [Step(bundle, key, at, min(key.tokens, start - at)) for at in range(origin, start, key.tokens)]
            return [*steps, Step(bundle, key, start, count, parents)]

        return [found[start:] for found in forced_logits(bundle, backend, [prefix + x for x in sequences], schedule)]

    [tree] = logits([rows], parents := [-1, 0, *range(count - 2)])
    if routed_layers(bundle, bundle.settings.layer_range):
        # In other rows a branch would round otherwise, and break near ties otherwise. So only the other branch changes.
        changed = [[token if row in own else rows[0] for row, token in enumerate(rows)] for own in branches]
        alone = [found[own] for found, own in zip(logits(changed, parents), branches, strict=True)]
    else:
        alone = logits([[rows[row] for row in branch] for branch in branches], None)
    pairs = (zip(found, tree[branch], strict=True) for found, branch in zip(alone, branches, strict=True))
    return np.array([divergence(*row) for branch in pairs for row in branch])
