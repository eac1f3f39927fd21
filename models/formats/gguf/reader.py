"""The tensors of a GGUF file, or of a split one, as a Hugging Face checkpoint would hold them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType, dequantize

from sparkport.models.files import Files
from sparkport.models.formats.gguf.header import Entry, Header, read_header
from sparkport.models.formats.gguf.names import family_in_gguf, hugging_face_name
from sparkport.models.formats.gguf.qwen35_tensors import JOINED, as_published
from sparkport.models.formats.reader import Shape, Tensor, file_tensor, flat_shape, stacked
from sparkport.runtime.errors import SparkportError

ROPE_DIVISORS = "rope_freqs.weight"
LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_PERMUTED = ("llama", "smollm3", "granite", "granitemoe")
# Ollama keeps a vision or audio tower in the text model's file.
_OTHER_TOWERS = ("v.", "a.", "mm.")
_FLOATS = {
    GGMLQuantizationType.F32: np.dtype(np.float32),
    GGMLQuantizationType.F16: np.dtype(np.float16),
    GGMLQuantizationType.BF16: np.dtype(ml_dtypes.bfloat16),
}


class GgufReader:
    def __init__(self, files: Files, filename: str) -> None:
        self.where = f"{files.location}/{filename}"
        self.name = split[1] if (split := _SPLIT.fullmatch(filename)) else re.sub(r"(?i)\.gguf$", "", filename)
        parts = _read_parts(files, filename)
        self.metadata = parts[0].metadata
        self.entries = {name: entry for part in parts for name, entry in part.tensors.items()}
        count = len(self.entries)
        self.entries = {name: entry for name, entry in self.entries.items() if not name.startswith(_OTHER_TOWERS)}
        if self.metadata.get("general.type") == "adapter":
            raise SparkportError(
                f"{self.where} is a LoRA adapter. Pass the PEFT folder that it was made from as --adapter."
            )
        if self.metadata.get("split.tensors.count", count) != count:
            raise SparkportError(
                f"{self.where} is part of a split model whose other parts do not match it. Keep them all in one "
                "folder, named like model-00001-of-00003.gguf."
            )
        self.architecture = str(self.metadata.get("general.architecture"))
        self.family = family_in_gguf(self.architecture, self.where)
        self._names = {hugging_face_name(name, self.family, self.where): place for name, place in self._stored()}
        kinds = Counter(entry.kind.name for entry in self.entries.values() if entry.kind not in _FLOATS)
        self.quantised = f"GGUF {', '.join(kind for kind, _ in kinds.most_common())}" if kinds else None

    def names(self) -> list[str]:
        return list(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def tensor(self, name: str, shape: Shape) -> Tensor:
        stored, part = self._names[name]
        tensor = self.decoded(stored)
        if self.architecture == "qwen35":
            return as_published(name, tensor, part, self.metadata)
        if self.architecture == "gemma3" and name.endswith("norm.weight"):  # its converter adds the 1 of 1 + w
            return replace(tensor, read=lambda rows: tensor.read(rows) - tensor.dtype.type(1))
        if self.architecture in _PERMUTED and name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = self.metadata[f"{self.architecture}.attention.head_count"]
            if name.endswith("k_proj.weight"):
                heads = self.metadata.get(f"{self.architecture}.attention.head_count_kv", heads)
            return _unpermuted(tensor, shape[0] // heads)
        return tensor

    def _stored(self) -> Iterator[tuple[str, tuple[str, int | None]]]:
        """Yield each of the model's tensors, with the stored one that holds it and which part of that it is."""
        # A block that predicts further tokens is no part of the model itself.
        extra_blocks = (name.partition("nextn.")[0] for name in self.entries if ".nextn." in name)
        skipped = (ROPE_DIVISORS, *LONGROPE.values(), *extra_blocks)
        for name in (name for name in self.entries if not name.startswith(skipped)):
            if joined := next((module for module in JOINED if f".{module}." in name), None):
                yield from ((name.replace(joined, half), (name, part)) for part, half in enumerate(JOINED[joined]))
            else:
                yield name, (name, None)

    def decoded(self, gguf_name: str) -> Tensor:
        entry = self.entries[gguf_name]
        if entry.kind in _FLOATS:
            return file_tensor(entry.path, entry.offset, entry.shape, _FLOATS[entry.kind])
        return _dequantised(gguf_name, entry)


def _read_parts(files: Files, filename: str) -> list[Header]:
    names = [filename]
    if (split := _SPLIT.fullmatch(filename)) and int(split[3]):
        names = [f"{split[1]}-{part + 1:05}-of-{split[3]}{split[4]}" for part in range(int(split[3]))]
    parts = []
    for name in names:
        path = files.find(name)
        if path is None:
            raise SparkportError(f"{name} is missing from {files.location}. Check the name, or fetch it.")
        parts.append(read_header(path))
    return parts


def _dequantised(name: str, entry: Entry) -> Tensor:
    blocks = file_tensor(entry.path, entry.offset, entry.byte_shape, np.dtype(np.uint8)).flat()

    def read(rows: range) -> np.ndarray:
        with np.errstate(all="ignore"):  # the checkpoint refuses what is not finite
            return dequantize(blocks.read(rows), entry.kind).astype(np.float32, copy=False)

    try:
        if len(entry.shape) not in (2, 3) or 0 in entry.shape:
            raise NotImplementedError
        read(range(1))
    except NotImplementedError:
        raise SparkportError(
            f"{entry.path} stores {name} as {entry.kind.name} of shape {list(entry.shape)}, which the gguf package "
            "cannot decode. Pass another quantisation of the model."
        ) from None
    return stacked(entry.shape, Tensor(flat_shape(entry.shape), np.dtype(np.float32), read))


def _unpermuted(tensor: Tensor, head_dim: int) -> Tensor:
    """Undo llama.cpp's interleaving of the two halves of each head, which it needs to rotate neighbouring rows."""

    def read(rows: range) -> np.ndarray:
        first = rows.start // head_dim * head_dim
        heads = tensor.read(range(first, -(-rows.stop // head_dim) * head_dim))
        halves = heads.reshape(-1, head_dim // 2, 2, heads.shape[1]).swapaxes(1, 2).reshape(heads.shape)
        return halves[rows.start - first : rows.stop - first]

    return replace(tensor, read=read)
