"""A bundle on disk: its manifest, graphs, embedding table and tokenizer."""

import json
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array, Encoding, Tensors
from sparkport.runtime.bundle.graph import Graph, Precompiled
from sparkport.runtime.bundle.manifest import FORMAT, VERSION, Embedding, FileRecord, GraphKey, Manifest, Slice
from sparkport.runtime.bundle.side import side_inputs
from sparkport.runtime.bundle.signature import Signature
from sparkport.runtime.errors import DamagedBundle, SparkportError
from sparkport.runtime.files import file_sha256, key_of, write_text
from sparkport.runtime.language.tokenizer import Tokenizer, first_token
from sparkport.runtime.schema import check_version
from sparkport.runtime.text import read_json, read_text

MANIFEST = "manifest.json"
_BELOW_ONE = 1 - 1e-7


def is_bundle(folder: Path) -> bool:
    try:
        data = read_json(folder / MANIFEST)
    except SparkportError:
        return False
    return isinstance(data, dict) and data.get("format") == FORMAT


def record_files(folder: Path, names: Iterable[str]) -> dict[str, FileRecord]:
    return {name: FileRecord(sha256=file_sha256(folder / name), bytes=(folder / name).stat().st_size) for name in names}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_text(folder / MANIFEST, manifest.model_dump_json(indent=1) + "\n")


class Bundle:
    """An open bundle. Opening checks the manifest and each file's size; a file's hash is checked on first use."""

    def __init__(self, folder: str | Path, manifest: Manifest | None = None) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self.manifest = manifest or _read_manifest(self.folder)
        self.spec, self.settings = self.manifest.spec, self.manifest.settings
        self.geometry, self.keys = self.manifest.geometry, self.settings.graphs
        self._checked: set[str] = set()
        self._mapped = cache(self._map)
        self._signatures = cache(partial(self.settings.signature, self.spec))
        self._tables: dict[str, Tensors] = {}
        self._graphs: dict[str, Graph] = {}
        for name, record in self.manifest.files.items():
            path = self.folder / name
            if not path.resolve().is_relative_to(self.folder):
                raise SparkportError(f"{path} is a link that points outside the bundle. Copy the file itself.")
            if not path.is_file():
                raise DamagedBundle(f"{path} is missing")
            if (size := path.stat().st_size) != record.bytes:
                raise DamagedBundle(f"{path} has {size} bytes, not {record.bytes}")
        self._stamps = {name: _stamp(self.folder, name) for name in self.manifest.files}

    @cached_property
    def sha256(self) -> str:
        """The hash of the manifest, which holds the hash of every other file."""
        return file_sha256(self.folder / MANIFEST)

    def path(self, name: str) -> Path:
        """Return the path of one of the bundle's files, after checking its hash."""
        path = self.folder / name
        if name in self.manifest.left_out:
            self.require_weights()
        self.require_same([name])
        if name not in self._checked:
            if file_sha256(path) != self.manifest.files[name].sha256:
                raise DamagedBundle(f"{path} does not have its recorded hash")
            self._checked.add(name)
        return path

    def require_same(self, names: Iterable[str]) -> None:
        """Refuse files that were replaced since the bundle was opened, or a model would mix old and new weights."""
        for name in names:
            if name in self._stamps and (stamp := _stamp(self.folder, name)) != self._stamps[name]:
                if not stamp or file_sha256(self.folder / name) != self.manifest.files[name].sha256:
                    raise SparkportError(f"{self.folder} has changed since it was loaded ({name}). Load it again.")
                self._stamps[name] = stamp

    def graph(self, part: Slice, key: GraphKey) -> Graph:
        file = part.graphs[key.name].file
        self.require_same((file, part.weights))
        if file not in self._graphs:
            binaries = tuple(
                Precompiled(b.soc, b.qnn_version, b.shared, self.path(b.graphs[file]), self.path(b.file), b.vtcm_mb)
                for b in self.manifest.binaries
                if file in b.graphs
            )
            records, names = self.manifest.files | self.manifest.left_out, (file, part.weights)
            path, data = (binaries[0].loader, binaries[0].binary) if self.manifest.left_out else map(self.path, names)
            self._graphs[file] = Graph(path, (data,), key_of(*(records[name].sha256 for name in names)), binaries)
        return self._graphs[file]

    def graphs(self, part: Slice) -> list[Graph]:
        return list(dict.fromkeys(self.graph(part, key) for key in self.keys.values() if key.name in part.graphs))

    def signature(self, part: Slice, key: GraphKey | None = None) -> Signature:
        """Return the ports of one of a slice's graphs, by default of its longest decode graph."""
        return self._signatures(part.layer_range, part.head, key or self.keys["decode"])

    def encoding(self, part: Slice, stage: str) -> Encoding:
        return part.encodings.get(stage) or Encoding(dtype="float16" if self.settings.recipe == "fp16" else "float32")

    def tables(self, part: Slice) -> Tensors:
        """Return the slice's arrays for the host: the parts of its bases, and a 4-bit head's gain."""
        if part.name not in self._tables:
            self._tables[part.name] = safetensors.numpy.load_file(self.path(part.tables)) if part.tables else {}
        return self._tables[part.name]

    def table(self, part: Slice, name: str) -> Array:
        if name not in self.tables(part):
            raise DamagedBundle(f"slice {part.name} has no table {name}")
        return self.tables(part)[name]

    def basis(self, part: Slice, stage: str) -> Basis:
        return Basis(**{str(field): self.table(part, key) for field, key in part.bases.get(stage, {}).items()})

    def to_graph(self, part: Slice, stage: str, values: Array) -> Array:
        """Convert a stage's values in the checkpoint's basis to the codes that the slice's graphs take."""
        if stage == "logits" and (cap := self.spec.logit_cap):
            values = cap * np.arctanh(np.clip(values / cap, -_BELOW_ONE, _BELOW_ONE))
        return self.encoding(part, stage).encode(self.basis(part, stage).to_graph(values))

    def to_checkpoint(self, part: Slice, stage: str, codes: Array) -> Array:
        values = self.basis(part, stage).to_checkpoint(self.encoding(part, stage).decode(codes))
        return self.spec.capped(values) if stage == "logits" else values

    def require_weights(self) -> None:
        if self.manifest.left_out:
            raise SparkportError(
                f"{self.folder} was cut down to the context binaries for {self.settings.soc}, and this needs the "
                "weights and graphs that were left out. Use the bundle that it was packaged from."
            )

    def require_whole(self) -> None:
        if not self.manifest.whole:
            start, stop = self.settings.layers
            raise SparkportError(
                f"{self.folder} holds layers {start}:{stop} of {self.spec.layers}"
                f"{'' if self.settings.head else ' and no head'}, so it cannot turn tokens into logits. "
                "Check it with `sparkport verify`, or make a whole model with `sparkport build`."
            )

    @cached_property
    def embedding(self) -> Array:
        """The embedding table as it is stored, memory-mapped; bfloat16 shows as uint16."""
        self.require_whole()
        assert self.manifest.embedding is not None
        return self._mapped(self.manifest.embedding, self.spec.hidden)[0]

    def embed(self, tokens: Sequence[int]) -> Array:
        self.require_whole()
        return self.rows(self.manifest.embedding, tokens, self.spec.hidden) * np.float32(self.spec.embedding_scale)

    def side_inputs(self, tokens: Sequence[int]) -> Array:
        """Return every layer's side input, as [tokens, layers, side]."""
        rows = self.rows(self.manifest.side_table, tokens, self.spec.layers * (self.spec.side or 0))
        return side_inputs(self.spec, rows, self.embed(tokens), self.side_weights)

    @cached_property
    def side_weights(self) -> Tensors:
        if self.manifest.side_weights is None or self.manifest.side_table is None:
            raise DamagedBundle("the model takes side inputs, and their table is missing")
        return safetensors.numpy.load_file(self.path(self.manifest.side_weights))

    def rows(self, table: Embedding | None, tokens: Sequence[int] | Array, width: int) -> Array:
        """Return float32 [tokens, width] from a table that has a row for each token of the vocabulary."""
        assert table is not None
        stored, scales = self._mapped(table, width)
        rows = stored[np.asarray(tokens, np.intp)]
        rows = (rows.astype(np.uint32) << 16).view(np.float32) if rows.dtype == np.uint16 else rows.astype(np.float32)
        return rows if scales is None else rows * scales[np.asarray(tokens, np.intp), None]

    def _map(self, table: Embedding, width: int) -> tuple[Array, Array | None]:
        dtype = np.dtype("uint16" if table.dtype == "bfloat16" else table.dtype)
        if self.manifest.files[table.file].bytes != self.spec.vocab * width * dtype.itemsize:
            raise DamagedBundle(f"{table.file} does not fit the model's size")
        stored = np.asarray(np.memmap(self.path(table.file), dtype, "r", shape=(self.spec.vocab, width)))
        return stored, np.fromfile(self.path(table.scales), "<f4") if table.scales else None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        name = self.manifest.tokenizer
        return Tokenizer(read_text(self.path(name)), self.manifest.chat) if name else None

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise SparkportError(
                f"{self.folder} has no tokenizer, so it takes token ids and not text. "
                "Build it from a checkpoint that has a tokenizer.json."
            )
        return self.tokenizer

    @cached_property
    def first_token(self) -> int | None:
        stored = self.manifest.first_token
        return first_token(self.tokenizer, None) if stored is None else stored

    def logits(self, codes: Array) -> Array:
        return self.to_checkpoint(self.manifest.slices[-1], "logits", codes)

    def check_fits(self, tokens: int, what: str = "The input") -> None:
        if tokens > self.settings.context:
            raise SparkportError(
                f"{what} has {tokens} tokens, but the bundle's context is {self.settings.context}. "
                "Shorten it, or build with a larger --context."
            )


def _stamp(folder: Path, name: str) -> tuple[int, ...]:
    try:
        status = (folder / name).stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise SparkportError(f"{folder} is not a bundle: {cause}. Pass a folder that `sparkport build` wrote.")
    try:
        data = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise DamagedBundle(f"{path} is not valid JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise SparkportError(f"{path} is not a sparkport manifest. Pass a folder that `sparkport build` wrote.")
    check_version(folder, data.get("format_version"), VERSION)
    try:
        return Manifest.parse(data, str(path), "")
    except SparkportError as error:
        raise DamagedBundle(str(error).rstrip(". ")) from None


def add_to_manifest(folder: Path, name: str) -> None:
    """Record one more file. The manifest is read afresh, since an open `Bundle` misses what was added after it."""
    manifest = Bundle(folder).manifest
    write_manifest(folder, manifest.replace(files=manifest.files | record_files(folder, [name])))
