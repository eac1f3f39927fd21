"""Which of the sequences that were run before shares the most with a new prompt."""

from collections.abc import Sequence


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
