"""Safetensors files, sharded or not. A shard is fetched and its header read when first needed."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Annotated

import ml_dtypes
import numpy as np
from pydantic import Field, NonNegativeInt

from sparkport.models.files import Files, read_object
from sparkport.models.formats.reader import MAX_TENSOR_ELEMENTS, Shape, Tensor, file_tensor, truncated
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.schema import Record

MAX_HEADER_BYTES = 100 << 20

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class _Entry(Record):
    dtype: str
    shape: Annotated[tuple[NonNegativeInt, ...], Field(max_length=8)]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class Safetensors:
    quantised: str | None = None

    def __init__(self, files: Files) -> None:
        self._files = files
        self._headers: dict[str, dict[str, Tensor]] = {}

    def names(self) -> list[str]:
        return list(self._shards)

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def tensor(self, name: str, shape: Shape = ()) -> Tensor:
        shard = self._shards.get(name)
        if shard is None or name not in self._header(shard):
            raise SparkportError(
                f"{shard or 'The checkpoint'} in {self._files.location} lacks the tensor {name}. Fetch it again."
            )
        return self._header(shard)[name]

    @cached_property
    def _shards(self) -> dict[str, str]:
        """The file of each tensor. As in transformers, a single file wins over an index left behind."""
        files = self._files
        if not files.find(_SINGLE, optional=True) and files.find(_INDEX, optional=True):
            shards = read_object(files, _INDEX).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
                raise SparkportError(f"{_INDEX} of {files.location} has no valid weight_map. Fetch it again.")
            return shards
        if not files.find(_SINGLE):
            raise no_model(files, _SINGLE)
        return dict.fromkeys(self._header(_SINGLE), _SINGLE)

    def _header(self, shard: str) -> dict[str, Tensor]:
        if shard not in self._headers:
            path = self._files.find(shard)
            if path is None:
                raise SparkportError(f"The shard {shard} is missing from {self._files.location}. Fetch it.")
            self._headers[shard] = read_header(path)
        return self._headers[shard]


def read_header(path: Path) -> dict[str, Tensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if len(start) < 9:
            raise truncated(path, 9)
        if start[8:] != b"{":
            raise SparkportError(f"{path} is not a safetensors file. Fetch it again.")
        if length > MAX_HEADER_BYTES:
            raise SparkportError(
                f"{path} claims a header of {length:,} bytes, over the limit of 100 MiB. Fetch it again."
            )
        if 8 + length > size:
            raise truncated(path, 8 + length)
        file.seek(8)
        try:
            header = json.loads(file.read(length))
        except (ValueError, RecursionError):
            raise SparkportError(f"{path} has a damaged header. Fetch it again.") from None
    header.pop("__metadata__", None)
    entries = {name: _Entry.parse(entry, f"{path}, tensor {name}", "Fetch it again.") for name, entry in header.items()}
    tensors = {name: _tensor(path, 8 + length, name, entry) for name, entry in entries.items()}
    end = 0
    for first, last in sorted(entry.data_offsets for entry in entries.values()):
        if first != end:
            raise SparkportError(f"{path} has a damaged header: its tensors overlap or leave gaps. Fetch it again.")
        end = last
    if 8 + length + end > size:
        raise truncated(path, 8 + length + end)
    return tensors


def _tensor(path: Path, data_start: int, name: str, entry: _Entry) -> Tensor:
    first, last = entry.data_offsets
    elements = math.prod(entry.shape)
    if entry.dtype not in _DTYPES:
        raise SparkportError(f"{path} stores {name} as {entry.dtype}, which is not supported. Pass the bf16 model.")
    if elements > MAX_TENSOR_ELEMENTS:
        raise SparkportError(f"{path} claims {elements:,} values for {name}, over the limit of 2^33. Fetch it again.")
    if elements * _DTYPES[entry.dtype].itemsize != last - first:
        raise SparkportError(
            f"{path} has a damaged header: the size of {name} does not match its shape. Fetch it again."
        )
    return file_tensor(path, data_start + first, entry.shape or (1,), _DTYPES[entry.dtype])


def no_model(files: Files, missing: str) -> SparkportError:
    """Name what a folder holds in place of the file that a model would have."""
    names, where = files.names(), files.location
    if "adapter_config.json" in names:
        return SparkportError(f"{where} is a LoRA adapter, not a whole model. Pass it as --adapter.")
    if ggufs := [name for name in names if name.lower().endswith(".gguf")]:
        return SparkportError(f"{where} holds GGUF files. Name the one to use: --model {where}/{ggufs[0]}")
    if missing == _SINGLE and any(name.endswith(".safetensors") for name in names):
        return SparkportError(f"{where} has safetensors files but neither {_SINGLE} nor {_INDEX}. Fetch the index.")
    pickles = [name for name in names if name.endswith((".bin", ".pt", ".pth", ".ckpt", ".pkl"))]
    if pickles and not any(name.endswith(".safetensors") for name in names):
        return SparkportError(
            f"{where} has only pickled weights ({pickles[0]}), which can run code and are never opened. "
            "Convert them to safetensors."
        )
    if "manifest.json" in names:
        return SparkportError(f"{where} is a bundle, not a checkpoint. Pass the model that it was made from.")
    return SparkportError(f"{where} has no {missing}. Pass the folder that holds config.json and the weights.")
