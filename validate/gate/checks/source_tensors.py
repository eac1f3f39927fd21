"""The tensors that a recipe leaves alone, which must be bit-exact against the source."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path

import numpy as np
import onnx_ir as ir

from sparkport.export.genai.tables import round_rows
from sparkport.export.graph import head_pieces
from sparkport.export.weights import SIDE_TABLE, CheckpointWeights, head_names, layer_names
from sparkport.models.architectures.places import EMBEDDING
from sparkport.models.checkpoint import Checkpoint
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import Embedding
from sparkport.runtime.bundle.side import SIDE_WEIGHTS
from sparkport.runtime.errors import DamagedBundle
from sparkport.runtime.files import key_of
from sparkport.validate.gate.expected import lacking
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.subjects import BundleSubject
from sparkport.validate.result import counted

_HEAD_TABLE, _HEAD_GAIN = "the head's table", "the head's gain"
_SCALES = " (its scales)"


def check(subject: BundleSubject) -> Findings:
    bundle, expected = subject.bundle, subject.expected
    key = f"digests.{key_of(untouched_names(bundle), bundle.settings.recipe == 'fp16')}"
    digests = expected.text(key, lambda: " ".join(source_digests(bundle, expected.source.checkpoint)))
    yield check_source_tensors(bundle, digests.split()) if digests else lacking("The tensors that must be bit-exact")


def digest(tensor: Array) -> str:
    return _digest([tensor])


def untouched_names(bundle: Bundle) -> list[str]:
    """Return the tensors that must be bit-exact: those that the host reads, and for a float recipe all the weights."""
    spec, settings, head = bundle.spec, bundle.settings, bundle.manifest.head_table
    names = [EMBEDDING, *([SIDE_TABLE, *SIDE_WEIGHTS] if spec.side else [])]
    if head:
        names += [_HEAD_GAIN] if head == bundle.manifest.embedding else [_HEAD_GAIN, _HEAD_TABLE]
    names += [name + _SCALES for name, table in _tables(bundle).items() if table.scales and name in names]
    if not (settings.kv_bits or bundle.manifest.left_out):
        names += [*(name for layer in settings.layer_range for name in layer_names(spec, layer)), *head_names(spec)]
    return names


def source_digests(bundle: Bundle, checkpoint: Checkpoint) -> Iterator[str]:
    weights, scale = CheckpointWeights(checkpoint, bundle.settings), np.float32(bundle.spec.logit_scale)

    def blocks(table: str) -> Iterator[Array]:
        if table != _HEAD_TABLE:
            return weights.embedding_blocks(table)
        return ((weights.tensor(piece).T / scale).astype(np.float16) for piece in head_pieces(bundle.spec))

    for name in untouched_names(bundle):
        if table := _tables(bundle).get(source := name.removesuffix(_SCALES)):
            # A package may hold a table at 8 bits: then it must be the source's, rounded.
            rounded = (round_rows(block.astype(np.float32))[name != source] for block in blocks(source))
            yield _digest(rounded if table.scales else blocks(source))
        elif name == _HEAD_GAIN:
            yield digest(weights.tensor("final_norm.weight") * scale)
        else:
            halved = bundle.settings.recipe == "fp16" and name not in SIDE_WEIGHTS
            yield digest(weights.tensor(name).astype(np.float16 if halved else np.float32))


def check_source_tensors(bundle: Bundle, digests: list[str]) -> Check:
    """Compare the bundle's tensors with `digests`, the source's hashes in the order of `untouched_names`."""
    names = untouched_names(bundle)
    wrong = {name for name, _ in set(_bundle_digests(bundle)) ^ set(zip(names, digests, strict=True))}
    problems = [f"{name} differs from the source's." for name in names if name in wrong]
    others = f" and {counted(len(names) - 1, 'other tensor')}" * (len(names) > 1)
    return Check.of("source_tensors", problems, f"The source's bits are unchanged in the embedding table{others}.")


def _tables(bundle: Bundle) -> dict[str, Embedding]:
    manifest = bundle.manifest
    tables = {EMBEDDING: manifest.embedding, SIDE_TABLE: manifest.side_table, _HEAD_TABLE: manifest.head_table}
    return {name: table for name, table in tables.items() if table}


def _bundle_digests(bundle: Bundle) -> Iterator[tuple[str, str]]:
    """Yield each tensor's name and hash. A weight has several if the graphs read it from several places."""
    manifest = bundle.manifest
    for name, table in _tables(bundle).items():  # `files` has found that the manifest's hashes hold
        yield name, manifest.files[table.file].sha256
        if table.scales:
            yield name + _SCALES, manifest.files[table.scales].sha256
    if bundle.spec.side:
        yield from ((name, digest(values)) for name, values in bundle.side_weights.items())
    if manifest.head_table:
        yield _HEAD_GAIN, digest(bundle.table(manifest.slices[-1], "head_gain"))
    for part in () if bundle.settings.kv_bits or manifest.left_out else manifest.slices:
        graphs = [ir.load(graph.path).graph for graph in bundle.graphs(part)]
        tensors = ((name, value.const_value) for graph in graphs for name, value in graph.initializers.items())
        places = {(name, t.path, t.nbytes, t.offset or 0) for name, t in tensors if isinstance(t, ir.ExternalTensor)}
        yield from ((name, digest(_stored(path, size, at))) for name, path, size, at in places)


def _stored(path: str, size: int, offset: int) -> Array:
    try:
        return np.fromfile(path, np.uint8, size, offset=offset)
    except (OSError, ValueError):
        raise DamagedBundle(f"a graph reads weights that are not in {Path(path).name}") from None


def _digest(blocks: Iterable[Array]) -> str:
    whole = sha256()
    for block in blocks:
        whole.update(np.ascontiguousarray(block).view(np.uint8).data)
    return whole.hexdigest()
