"""Capture a slice's real inputs, and the reference's output for them."""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from sparkport.calibration.data.corpus import Corpus
from sparkport.models.carry import Carry
from sparkport.models.reference import Reference
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.signature import Geometry, Signature
from sparkport.runtime.engine.cache import position_tables, write_entries
from sparkport.runtime.files import replacing
from sparkport.runtime.progress import note, track

VERSION = 1
VERSION_KEY = "format_version"
"""Absent in version 1, whose keys are fixed by the files that people hold."""


@dataclass(frozen=True)
class Captured:
    shape: tuple[int, ...]
    max_abs: float


def capture_key(name: str, signature: Signature) -> str:
    """Files of one layer use the `_sw` names even for a full layer."""
    return name.replace("_full", "_sw") if len(signature.layers) == 1 else name


def capture_positions(signature: Signature) -> list[int]:
    """Where the caches are part full, just full, and full or wrapped."""
    geometry = signature.geometry
    filled = min(min(geometry.slots(kind), geometry.context) for kind in signature.kinds)
    just_full = filled if filled < geometry.context else max(1, filled - 1)
    return sorted({max(1, filled // 2), just_full, geometry.context})


def write_capture(
    reference: Reference, signature: Signature, corpus: Corpus, samples: int, out: Path
) -> dict[str, Captured]:
    positions = capture_positions(signature)
    sequences = _sequences(corpus, reference.checkpoint.first_token, -(-samples // len(positions)), positions[-1] + 1)
    points = [(i, position) for i in range(len(sequences)) for position in positions][:samples]
    written = {}
    with replacing(out) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, arrays in _arrays(reference, signature, sequences, points):
            key, stacked = capture_key(name, signature), np.stack(arrays).astype(np.float32, copy=False)
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stacked)
            written[key] = Captured(stacked.shape, float(np.abs(stacked).max()))
    return written


def _sequences(corpus: Corpus, first: int | None, count: int, length: int) -> list[list[int]]:
    """Spread over the corpus's files; one that runs out goes on into the next."""
    tokens, parts = corpus.tokens, corpus.parts
    if len(tokens) < length:
        note(f"The text has {len(tokens)} tokens and the context needs {length}, so it is repeated.")
    rounds, sequences = -(-count // len(parts)), []
    for i in range(count):
        part = i % len(parts)
        start = sum(map(len, parts[:part])) + len(parts[part]) * (i // len(parts)) // rounds
        body = list(islice(cycle(tokens), start, start + length))
        sequences.append(body if first is None or body[0] == first else [first, *body[:-1]])
    return sequences


def _arrays(
    reference: Reference, signature: Signature, sequences: Sequence[list[int]], points: Sequence[tuple[int, int]]
) -> Iterator[tuple[str, list[Array]]]:
    geometry = signature.geometry
    carries, ports = [Carry(tokens) for tokens in sequences], signature.inputs()
    hidden = reference.hidden(sequences, signature.layers.start, carries)
    yield "x", [hidden[i][None, None, position] for i, position in points]
    for kind in signature.kinds:
        tables = [position_tables(geometry, kind, position, 1) for _, position in points]
        yield from ((name, [table[name] for table in tables]) for name in tables[0] if name in ports)
    sides = [reference.side_inputs(tokens) for tokens in sequences] if geometry.spec.side else []
    for index, layer in enumerate(track(signature.layers, "Capturing layers")):
        outputs = reference.layer(layer, hidden, carries)
        hidden = [output.hidden for output in outputs]
        for side, entries in (("k", [output.keys for output in outputs]), ("v", [output.values for output in outputs])):
            if f"{side}_cache_{index}" in ports:
                yield f"{side}_cache_{index}", [_cache(geometry, layer, entries[i][:, :at]) for i, at in points]
            if f"{side}_given_{index}" in ports:
                yield f"{side}_given_{index}", [entries[i][None, :, at : at + 1] for i, at in points]
        if sides:
            yield f"side_{index}", [sides[i][None, None, at, layer] for i, at in points]
    yield "hidden_out", [hidden[i][None, None, position] for i, position in points]


def _cache(geometry: Geometry, layer: int, entries: Array) -> Array:
    kind = geometry.spec.kinds[layer]
    cache = np.zeros((1, len(entries), geometry.slots(kind), entries.shape[2]), np.float32)
    write_entries(cache, entries[None], 0, roll=geometry.rolls(kind))
    return cache
