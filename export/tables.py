"""Tables with a row for each token, beside the embedding, that some bundles' hosts need."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sparkport.export.graph import head_pieces
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.bundle import Bundle, record_files, write_manifest
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import Embedding


def add_tables(folder: Path, weights: Weights) -> None:
    """To a bundle that is otherwise finished."""
    bundle, tables = Bundle(folder), {}
    if bundle.manifest.whole and bundle.settings.recipe == "w4a16-fast":
        tables["head_table"] = _head_table(bundle, weights)
    if tables:
        files = record_files(folder, {table.file for table in tables.values()} - bundle.manifest.files.keys())
        write_manifest(folder, bundle.manifest.replace(**tables, files=bundle.manifest.files | files))


def _head_table(bundle: Bundle, weights: Weights) -> Embedding:
    spec, embedding = bundle.spec, bundle.manifest.embedding
    assert embedding is not None

    def rows(piece: str) -> Array:
        return np.asarray(weights.tensor(piece).T / np.float32(spec.logit_scale))

    def tied(piece: str, tokens: slice) -> bool:
        return np.allclose(rows(piece), bundle.rows(embedding, np.r_[tokens], spec.hidden), atol=0)

    if all(tied(*piece) for piece in head_pieces(spec).items()):
        return embedding
    return _write(bundle.folder / "head.bin", (rows(piece).astype(np.float16) for piece in head_pieces(spec)))


def _write(path: Path, blocks: Iterable[Array]) -> Embedding:
    with path.open("wb") as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block).view(np.uint8).data)
    return Embedding.model_validate({"file": path.name, "dtype": block.dtype.name})
