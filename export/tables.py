"""Tables with a row for each token, beside the embedding, that some bundles' hosts need."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from sparkport.export.graph import head_pieces
from sparkport.export.weights import SIDE_TABLE, Weights
from sparkport.runtime.bundle.bundle import Bundle, record_files, write_manifest
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import Embedding
from sparkport.runtime.bundle.side import SIDE_WEIGHTS

_SIDE_TABLE, _SIDE_WEIGHTS = "side_table.bin", "side.safetensors"


def add_tables(folder: Path, weights: Weights) -> None:
    """Add the head's table and the side table to a bundle that is otherwise finished."""
    bundle, tables = Bundle(folder), dict[str, Any]()
    if bundle.manifest.whole and bundle.settings.recipe == "w4a16-fast":
        tables["head_table"] = _head_table(bundle, weights)
    names = {table.file for table in tables.values()}
    if bundle.manifest.whole and bundle.spec.side:
        safetensors.numpy.save_file({name: weights.tensor(name) for name in SIDE_WEIGHTS}, folder / _SIDE_WEIGHTS)
        tables |= {
            "side_table": _write(folder / _SIDE_TABLE, weights.embedding_blocks(SIDE_TABLE)),
            "side_weights": _SIDE_WEIGHTS,
        }
        names |= {_SIDE_TABLE, _SIDE_WEIGHTS}
    if tables:
        files = record_files(folder, sorted(names - bundle.manifest.files.keys()))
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
