"""A model's spec and weights under common names, read lazily from any format."""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from sparkport.models.architectures import read_architecture
from sparkport.models.architectures.base import EMBEDDING
from sparkport.models.formats.reader import FLOATS, MAX_TENSOR_ELEMENTS, Reader, Tensor
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.tokenizer import Tokenizer, first_token
from sparkport.runtime.schema import Record

_LAYER_TENSOR = re.compile(r"model\.layers\.(\d{1,9})\.")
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
        self._where = source.weights or source.model
        self.architecture = read_architecture(config, what)
        self.spec = self.architecture.spec(what)
        self.places = self.architecture.places(self.spec)
        for tensor, place in self.places.items():
            if math.prod(place.shape) > MAX_TENSOR_ELEMENTS:
                raise SparkportError(f"{what} gives {tensor} more values than the limit of 2^33. Check its sizes.")
        self.reader = open_reader()
        self.quantised = self.reader.quantised
        self._tokenizer = cache(read_tokenizer)
        self._tensors: dict[str, Tensor] = {}

    def require(self, names: Iterable[str]) -> None:
        """Fetch the shards that hold these tensors, and check that each is there, whole and of the right shape."""
        for name in names:
            self._tensor(name)

    def weight(self, name: str, rows: slice | None = None) -> np.ndarray:
        """A fresh float32 array; matrices are [out, in]."""
        return self._read(name, rows, np.dtype(np.float32))

    def transposed(self, name: str, rows: slice | None = None) -> np.ndarray:
        """`weight`, with matrices as [in, out]."""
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
        """A fresh array of the source's type, or of float32 where the source is quantised."""
        return self._read(name, rows, self._tensor(name).dtype)

    def blocks(self, name: str) -> list[slice]:
        """A tensor's rows, in pieces of a megabyte or two."""
        rows = range(len(self.places[name].rows))
        return [slice(block.start, block.stop) for block in self._tensor(name).blocks(rows)]

    def embed(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """float32 [T, hidden], reading only those rows."""
        tokens, order = np.unique(np.asarray(ids, np.int64), return_inverse=True)
        table = np.empty((len(tokens), self.spec.hidden), np.float32)
        for row, token in enumerate(tokens.tolist()):
            if not 0 <= token < self.spec.vocab:
                raise SparkportError(
                    f"Token {token} is outside the vocabulary of {self.spec.vocab}. Use the model's own tokenizer."
                )
            table[row] = self.weight(EMBEDDING, slice(token, token + 1))[0]
        return table[order]

    def fingerprint(self, names: Iterable[str]) -> str:
        """The SHA-256 of the spec and of these tensors, whatever their order and sharding."""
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
        declared = self.config.get("bos_token_id")
        return first_token(
            self.tokenizer(), declared if type(declared) is int and 0 <= declared < self.spec.vocab else None
        )

    def _tensor(self, name: str) -> Tensor:
        if name in self._tensors:
            return self._tensors[name]
        place = self.places[name]
        if not self._tensors:
            self._refuse_strays()
        stored = next((alias for alias in place.names if alias in self.reader), None)
        if stored is None:
            raise SparkportError(
                f"{self._where} lacks the tensor {place.names[0]}. Check that the config is the weights' own."
            )
        tensor = self.reader.tensor(stored, place.shape)
        if tensor.dtype not in FLOATS:
            raise SparkportError(
                f"{self._where} stores {stored} as {tensor.dtype}, and its config does not say how to decode that. "
                "Pass the model in bf16, fp16 or fp32."
            )
        if tensor.shape != place.shape:
            raise SparkportError(
                f"{self._where} has {stored} of shape {list(tensor.shape)}, but its config needs {list(place.shape)}. "
                "Check that the config is the weights' own."
            )
        self._tensors[name] = tensor
        return tensor

    def _refuse_strays(self) -> None:
        """A tensor that the config does not account for would be left out of the maths in silence."""
        expected = {alias for place in self.places.values() for alias in place.names}
        for name in sorted(set(self.reader.names()) - expected):
            layer = _LAYER_TENSOR.match(name)
            in_use = int(layer[1]) < self.spec.layers if layer else name in ("lm_head.bias", "model.norm.bias")
            if ".lora_" in name:
                raise SparkportError(
                    f"{self._where} holds a LoRA adapter ({name}). Merge it into its base model first."
                )
            if in_use and not name.endswith("rotary_emb.inv_freq"):
                raise SparkportError(
                    f"{self._where} has a tensor, {name}, that its config does not account for. "
                    "Check that the config is the weights' own."
                )

    def _contents(self, name: str) -> str:
        if self.random:
            return "seeded"
        tensor, digest = self._tensor(name), hashlib.sha256()
        for block in tensor.blocks(self.places[name].rows):
            digest.update(np.ascontiguousarray(tensor.read(block)).view(np.uint8).data)
        return f"{tensor.dtype} {digest.hexdigest()}"

    def _rows(self, name: str, rows: slice | None) -> range:
        wanted = self.places[name].rows[rows or slice(None)]
        if wanted.step != 1:
            raise ValueError("rows must be consecutive")
        return wanted

    def _read(self, name: str, rows: slice | None, dtype: np.dtype) -> np.ndarray:
        result = np.empty((len(self._rows(name, rows)), *self._tensor(name).shape[1:]), dtype)
        for place, values in self._read_blocks(name, rows):
            _copy(values, result[place])
        return result

    def _read_blocks(self, name: str, rows: slice | None) -> Iterator[tuple[slice, np.ndarray]]:
        """Each with its place among `rows`."""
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
    """By the exponent's bits, which for the 16-bit types is many times faster than `np.isfinite`."""
    bits = f"u{values.itemsize}"
    infinity = np.array(np.inf, values.dtype).view(bits)
    return bool((values.view(bits) & infinity).max() != infinity)
