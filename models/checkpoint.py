"""A model's spec and weights under common names, read lazily from any format."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from sparkport.models.architectures import read_architecture, text_config
from sparkport.models.architectures.places import EMBEDDING, HEAD
from sparkport.models.formats.reader import MAX_TENSOR_ELEMENTS, Reader
from sparkport.models.locator import Located, locate, refuse_strays
from sparkport.models.seeded_gains import plausible
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.tokenizer import Tokenizer, first_token
from sparkport.runtime.schema import Record

_HASHING_THREADS = 4


class Source(Record):
    """A model as its user names it. A checkpoint's own opens it again from any working directory."""

    model: str | None = None
    config: str | None = None
    weights: str | None = None
    revision: str | None = None
    adapter: str | None = None
    trust_remote_code: bool = False

    @property
    def named(self) -> bool:
        return bool(self.model or self.config or self.weights)


class Checkpoint:
    def __init__(
        self,
        name: str,
        source: Source,
        config: dict[str, Any],
        open_reader: Callable[[], Reader],
        read_tokenizer: Callable[[], Tokenizer | None],
    ) -> None:
        self.name = name
        self.source = source
        self.config = config
        self.random = source.model is None and source.weights is None
        what = source.config or f"The config of {source.model}"
        self._where = source.weights or source.model or name
        self.text_config = text_config(config, what)
        self.architecture = read_architecture(config, what)
        self.spec = self.architecture.spec(what)
        self.max_context = self.architecture.max_context()
        self.places = self.architecture.places(self.spec)
        if self.random and self.spec.tied:  # seeded weights exist under every name
            self.places[HEAD] = self.places[EMBEDDING]
        for tensor, place in self.places.items():
            if math.prod(place.shape) > MAX_TENSOR_ELEMENTS:
                raise SparkportError(f"{what} gives {tensor} more values than the limit of 2^33. Check its sizes.")
        self.reader = open_reader()
        self.quantised = self.reader.quantised
        self._tokenizer = cache(read_tokenizer)
        self._tensors: dict[str, Located] = {}

    def require(self, names: Iterable[str]) -> None:
        """Fetch the shards that hold these tensors, and check that each is there, whole and of the right shape."""
        for name in names:
            self._tensor(name)

    def stored_names(self, name: str) -> list[str]:
        """Return the reader's tensors that hold this one: just one, unless each expert has its own."""
        return self._tensor(name).names

    def weight(self, name: str, rows: slice | None = None) -> np.ndarray:
        """Return a fresh float32 array. Matrices are [out, in]."""
        return self._read(name, rows, np.dtype(np.float32))

    def transposed(self, name: str, rows: slice | None = None) -> np.ndarray:
        """Return `weight`, with matrices as [in, out]."""
        shape = self._tensor(name).shape
        if len(shape) == 1:
            return self.weight(name, rows)
        result = np.empty((shape[1], len(self._rows(name, rows))), np.float32)
        for place, values in self._read_blocks(name, rows):
            # With rows of a round length, a whole column would compete for one set of the processor's cache.
            band = np.empty((len(values), shape[1] + 16), np.float32)[:, :-16]
            _copy(values, band)
            result[:, place] = band.T
        return result

    def raw(self, name: str, rows: slice | None = None) -> np.ndarray:
        """Return a fresh array of the source's type, or of float32 where the source is quantised."""
        return self._read(name, rows, self._tensor(name).dtype)

    def blocks(self, name: str) -> list[slice]:
        """Cut a tensor's rows into pieces of a megabyte or two."""
        rows = self._rows(name, None)
        return [slice(block.start, block.stop) for block in self._tensor(name).blocks(rows)]

    def embed(self, ids: Sequence[int] | np.ndarray, table: str = EMBEDDING) -> np.ndarray:
        """Return these tokens' rows as stored, before any scale, in float32. No others are read."""
        tokens, order = np.unique(np.asarray(ids, np.int64), return_inverse=True)
        rows = np.empty((len(tokens), self.places[table].shape[1]), np.float32)
        for row, token in enumerate(tokens.tolist()):
            if not 0 <= token < self.spec.vocab:
                raise SparkportError(
                    f"Token {token} is outside the vocabulary of {self.spec.vocab}. Use the model's own tokenizer."
                )
            rows[row] = self.weight(table, slice(token, token + 1))[0]
        return rows[order]

    def fingerprint(self, names: Iterable[str]) -> str:
        """Return the SHA-256 of the spec and of these tensors, whatever their order and sharding."""
        digest = hashlib.sha256(self.spec.identity().encode())
        self.require(ordered := sorted(set(names)))
        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            for name, contents in zip(ordered, pool.map(self._contents, ordered), strict=True):
                digest.update(f"\n{name} {contents}".encode())
        return digest.hexdigest()

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer()

    @property
    def first_token(self) -> int | None:
        declared = (self.text_config | self.config).get("bos_token_id")
        return first_token(
            self.tokenizer(), declared if type(declared) is int and 0 <= declared < self.spec.vocab else None
        )

    def _tensor(self, name: str) -> Located:
        if name not in self._tensors:
            if not self._tensors:
                refuse_strays(self.spec, self.places, self.reader, self._where)
            located = locate(self.places[name], self.reader, self._where)
            self._tensors[name] = plausible(name, located, self.spec) if self.random else located
        return self._tensors[name]

    def _contents(self, name: str) -> str:
        return "seeded" if self.random else self._tensor(name).digest()

    def _rows(self, name: str, rows: slice | None) -> range:
        wanted = range(self.places[name].height)[rows or slice(None)]
        if wanted.step != 1:
            raise ValueError("rows must be consecutive")
        return wanted

    def _read(self, name: str, rows: slice | None, dtype: np.dtype) -> np.ndarray:
        result = np.empty((len(self._rows(name, rows)), *self._tensor(name).shape[1:]), dtype)
        for place, values in self._read_blocks(name, rows):
            _copy(values, result[place])
        return result

    def _read_blocks(self, name: str, rows: slice | None) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield a tensor's blocks, each with its place among `rows`."""
        tensor, wanted = self._tensor(name), self._rows(name, rows)
        for block in tensor.blocks(wanted):
            values = tensor.read(block)
            if not _finite(values):
                raise SparkportError(
                    f"{name} in {self._where} holds NaN or infinity. Fetch or convert the model again."
                )
            yield slice(block.start - wanted.start, block.stop - wanted.start), values


def _copy(values: np.ndarray, target: np.ndarray) -> None:
    if values.dtype == ml_dtypes.bfloat16 and target.dtype == np.float32:  # three times as fast as the cast
        np.left_shift(values.view(np.uint16), 16, out=target.view(np.uint32), dtype=np.uint32)
    else:
        target[:] = values


def _finite(values: np.ndarray) -> bool:
    """Test the exponent's bits, which for the 16-bit types is many times faster than `np.isfinite`."""
    bits = f"u{values.itemsize}"
    infinity = np.array(np.inf, values.dtype).view(bits)
    return bool((values.view(bits) & infinity).max() != infinity)
