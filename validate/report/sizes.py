"""What a bundle takes on disk, and its KV cache in memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import FileRecord

_KINDS_OF_FILE = {"*_qnn.bin": "Context binaries", "*.onnx": "Graphs", "*.data": "Weights and tables"}
_CONTEXTS = (512, 1024, 4096, 16384, 65536)


@dataclass(frozen=True)
class CacheSize:
    context: int
    bytes: int
    without_windows: int


def disk_sizes(bundle: Bundle) -> dict[str, int]:
    if not bundle.manifest.slices:
        return package_sizes(bundle.manifest.files)
    manifest, sizes = bundle.manifest, Counter[str]()
    kinds = {part.weights: "Layer weights" if part.layer_range else "Head weights" for part in manifest.slices}
    kinds |= {graph.file: "Graphs" for part in manifest.slices for graph in part.graphs.values()}
    kinds |= {binary.file: f"Context binaries, {binary.soc}" for binary in manifest.binaries}
    if manifest.side_table:
        kinds[manifest.side_table.file] = "Table of side inputs"
    if manifest.head_table:
        kinds[manifest.head_table.file] = "Head weights"
    if manifest.embedding:
        kinds[manifest.embedding.file] = "Embedding table"
    for name, record in manifest.files.items():
        sizes[kinds.get(name, "Tokenizer and tables")] += record.bytes
    return dict(sizes.most_common())


def package_sizes(files: Mapping[str, FileRecord]) -> dict[str, int]:
    sizes = Counter[str]()
    for name, file in files.items():
        kinds = (kind for pattern, kind in _KINDS_OF_FILE.items() if Path(name).match(pattern))
        sizes[next(kinds, "Tokenizer and other files")] += file.bytes
    return dict(sizes.most_common())


def cache_bits(bundle: Bundle) -> int:
    return bundle.settings.kv_bits or (16 if bundle.settings.recipe == "fp16" else 32)


def cache_sizes(bundle: Bundle) -> list[CacheSize]:
    """Return the KV cache's size at the bundle's own precision, had it been built for each of several contexts."""
    sizes = []
    for context in sorted({bundle.settings.context, *_CONTEXTS}):
        at_16_bits = replace(bundle.geometry, context=context).kv_bytes(bundle.settings.layer_range)
        sizes.append(CacheSize(context, *(at_16_bits[k] * cache_bits(bundle) // 16 for k in ("hybrid", "uniform"))))
    return sizes
