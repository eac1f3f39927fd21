"""Capture a slice's real inputs, and the reference's output for them."""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from sparkport.calibration.data.corpus import Corpus
from sparkport.export.weights import folded_bases
from sparkport.models.aux_inputs import AuxInputs
from sparkport.models.reference import Reference
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array, Encoding, Tensors
from sparkport.runtime.bundle.signature import Geometry, Port, Signature, input_stage, kv_owner
from sparkport.runtime.engine.masks import position_table
from sparkport.runtime.files import replacing
from sparkport.runtime.progress import note, track
from sparkport.runtime.state.slice_state import new_states

VERSION = 1
VERSION_KEY = "format_version"
"""Version 1 has no such array, since its keys must match the captures that people already have."""


@dataclass(frozen=True)
class Captured:
    shape: tuple[int, ...]
    max_abs: float


def capture_key(port: Port, signature: Signature) -> str:
    """Return the name of a port's array. Files of one layer use the `_sw` names even for a full layer."""
    return port.name.replace("_full", "_sw") if len(signature.layers) == 1 else port.name


def result_port(signature: Signature) -> Port:
    """Return the array that holds the reference's output, as a port."""
    return replace(signature.inputs["x"], name="hidden_out", stage=input_stage(signature.layers.stop))


def capture_positions(signature: Signature) -> list[int]:
    """Return the positions at which the caches are part full, just full, and full or wrapped."""
    geometry = signature.geometry
    filled = min([geometry.context, *map(geometry.slots, signature.kinds)])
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
        for port, arrays in _arrays(reference, signature, sequences, points):
            key, stacked = capture_key(port, signature), np.stack(arrays).astype(np.float32, copy=False)
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stacked)
            written[key] = Captured(stacked.shape, float(np.abs(stacked).max()))
    return written


def _sequences(corpus: Corpus, first: int | None, count: int, length: int) -> list[list[int]]:
    """Take sequences from all of the corpus's files. One that runs out goes on into the next."""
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
) -> Iterator[tuple[Port, list[Array]]]:
    geometry, aux_inputs, written = signature.geometry, [AuxInputs(tokens) for tokens in sequences], set()
    hidden = reference.hidden(sequences, signature.layers.start, aux_inputs)
    yield signature.inputs["x"], [hidden[i][None, None, position] for i, position in points]
    for port in signature.ports("cos", "sin", "mask"):
        yield port, [position_table(geometry, port, position) for _, position in points]
    sides = [reference.side_inputs(tokens) for tokens in sequences] if geometry.spec.side else []
    for layer in track(signature.layers, "Capturing layers"):
        outputs, owner = reference.layer(layer, hidden, aux_inputs), kv_owner(geometry.spec, layer)
        hidden = [output.hidden for output in outputs]
        for port in signature.ports("cache", "shared", layer=owner) if owner not in written else ():
            entries = [output.keys if port.tensor == "k" else output.values for output in outputs]
            yield port, [_state(geometry, port, entries[i], at) for i, at in points]
        written.add(owner)
        if ports := signature.ports("state", layer=layer):
            held = [_recurrent(signature, layer, outputs[i].rows, at) for i, at in points]
            yield from ((port, [each[port.name] for each in held]) for port in ports)
        for port in signature.ports("side", layer=layer):
            yield port, [sides[i][None, None, at, layer] for i, at in points]
    yield result_port(signature), [hidden[i][None, None, position] for i, position in points]


def _state(geometry: Geometry, port: Port, entries: Array, position: int) -> Array:
    """Return what the port holds at a position, from a layer's `entries` [heads, positions, size]."""
    assert port.kind
    held = geometry.positions(port.kind, position) if port.role == "cache" else np.array([position])
    return np.where(held[:, None] >= 0, entries[None].take(held.clip(0), 2), np.float32(0))


def _recurrent(signature: Signature, layer: int, rows: Tensors, position: int) -> Tensors:
    """Return what the ports of a layer's state hold at a position, from the layer's `rows` by stage."""
    lone, bases = replace(signature, layers=range(layer, layer + 1)), folded_bases(signature.geometry.spec, layer)
    states = new_states(lone, lambda _: Encoding(), np.empty)
    for state in set(states.values()):
        state.load([bases.get(stage, Basis()).to_graph(rows[stage][None, ..., :position, :]) for stage in state.stages])
    step = cast(Any, None)  # a recurrent state is the same for every graph
    return {port.name: states[port.stage].feed(step, port) for port in signature.ports("state", layer=layer)}
