"""The tables with a row for each token, which stay on the host: the bundle's own, or 8 bits with a scale a row."""

import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir

from sparkport.export.genai.stage import HostGraph
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import Embedding, Manifest

_ROWS_AT_ONCE = 4096


def write_tables(bundle: Bundle, folder: Path, narrow: bool) -> Manifest:
    """Write the tables, and return the bundle's manifest with them in it. A tied head's table is written once."""
    spec, manifest = bundle.spec, bundle.manifest
    widths = {"embedding": spec.hidden, "head_table": spec.hidden, "side_table": spec.layers * (spec.side or 0)}
    tables = {field: table for field in widths if (table := getattr(manifest, field))}
    written = {
        table: _round(bundle, table, width, folder) if narrow and not table.scales else _copy(bundle, table, folder)
        for table, width in {table: widths[field] for field, table in tables.items()}.items()
    }
    return manifest.replace(**{field: written[table] for field, table in tables.items()})


def round_rows(rows: Array) -> tuple[Array, Array]:
    """Return int8 codes, and the scales [rows, 1] that they are multiplied by."""
    scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(127)
    return np.rint(rows / np.where(scales > 0, scales, 1)).astype(np.int8), scales


def look_up(g: HostGraph, table: Embedding | None, shape: tuple[int, int], tokens: ir.Value) -> ir.Value:
    """Return the tokens' rows in float32. onnxruntime maps the file, so only the rows that are used take memory."""

    def rows(file: str, dtype: str, width: int) -> ir.Value:
        kind, dims = ir.DataType.from_numpy(np.dtype(dtype)), ir.Shape([shape[0], width])
        tensor = ir.ExternalTensor(file, 0, shape[0] * width * kind.bitwidth // 8, kind, shape=dims, name=file)
        return g.Gather(g.stored(tensor), tokens)

    assert table is not None
    values = g.cast(rows(table.file, table.dtype, shape[1]), "float32")
    return g.Mul(values, rows(table.scales, "float32", 1)) if table.scales else values


def _copy(bundle: Bundle, table: Embedding, folder: Path) -> Embedding:
    for name in table.files:
        shutil.copyfile(bundle.path(name), folder / name)
    return table


def _round(bundle: Bundle, table: Embedding, width: int, folder: Path) -> Embedding:
    scales_name, tokens = f"{Path(table.file).stem}_scales.bin", np.arange(bundle.spec.vocab)
    with (folder / table.file).open("wb") as codes_file, (folder / scales_name).open("wb") as scales_file:
        for at in range(0, len(tokens), _ROWS_AT_ONCE):
            codes, scales = round_rows(bundle.rows(table, tokens[at : at + _ROWS_AT_ONCE], width))
            codes_file.write(codes.tobytes())
            scales_file.write(scales.astype("<f4").tobytes())
    return Embedding(file=table.file, dtype="int8", scales=scales_name)
