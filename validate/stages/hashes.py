"""A hash for each stage and position, to find where two runs first differ without moving their tensors."""

from pathlib import Path

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.schema import Record
from sparkport.validate.result import Result, read_result

_OFFSET_BASIS = 0xCBF29CE484222325
_PRIME = np.uint64(0x100000001B3)


class Hashes(Result):
    algorithm: str = "fnv1a64"
    tokens: list[int]
    first_position: int
    stages: dict[str, list[str]]
    """The stages in dependency order, each with a hash for each position from the first."""


class Difference(Record):
    stage: str
    position: int
    hashes: tuple[str, str]


class HashComparison(Record):
    compared: int
    differing: int
    first_difference: Difference | None
    unshared_stages: list[str]


def fnv1a64(rows: Array) -> list[str]:
    """Hash each row of bytes. The hash is serial, so the rows are processed side by side."""
    state = np.full(len(rows), _OFFSET_BASIS, np.uint64)
    for column in np.ascontiguousarray(rows.T):
        state ^= column
        state *= _PRIME
    return [f"{value:016x}" for value in state.tolist()]


def hash_positions(values: Array) -> list[str]:
    return fnv1a64(np.ascontiguousarray(values, "<f4").reshape(len(values), -1).view(np.uint8))


def read_hashes(path: Path) -> Hashes:
    return read_result(Hashes, path, "Write it with `sparkport stages --hashes`.")


def compare_hashes(a: Hashes, b: Hashes) -> HashComparison:
    if a.tokens != b.tokens:
        raise SparkportError("The two runs had different tokens. Give both the same --prompt and --tokens.")
    compared, differences = 0, []
    for stage in (stage for stage in a.stages if stage in b.stages):
        theirs = dict(enumerate(b.stages[stage], b.first_position))
        for position, ours in enumerate(a.stages[stage], a.first_position):
            compared += position in theirs
            if theirs.get(position, ours) != ours:
                differences.append((stage, position, (ours, theirs[position])))
    if not compared:
        raise SparkportError("The two runs have no stage in common. Give both the same --stage and --layers.")
    first = [Difference(stage=stage, position=position, hashes=pair) for stage, position, pair in differences[:1]]
    return HashComparison(
        compared=compared,
        differing=len(differences),
        first_difference=first[0] if first else None,
        unshared_stages=sorted(a.stages.keys() ^ b.stages.keys()),
    )
