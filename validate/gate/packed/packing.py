"""Check an MLX or compressed-tensors checkpoint against its own config and against the model it was made from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sparkport.models.files import Files, open_files
from sparkport.models.formats.mlx import MlxReader
from sparkport.models.formats.packed import PackedReader
from sparkport.models.formats.reader import Tensor
from sparkport.models.formats.safetensors import Safetensors
from sparkport.models.source import config_of, reader_of
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import track
from sparkport.validate.gate.packed.counterparts import EMBEDDING, HEAD, Counterpart, find_counterparts, key_of


@dataclass(frozen=True)
class Finding:
    checked: int
    problems: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.problems


class Packing:
    """A packed checkpoint beside its source. Nothing here depends on their architecture."""

    def __init__(self, folder: str | Path, source: str | Path) -> None:
        self.files, self.source_files = open_files(str(folder)), open_files(str(source))
        self.config, self.source_config = _config(self.files), _config(self.source_files)
        self.name = Path(self.files.location).name
        reader, original = reader_of(self.files, self.config), reader_of(self.source_files, self.source_config)
        if not isinstance(reader, PackedReader):
            raise SparkportError(
                f"{self.name} is neither an MLX nor a compressed-tensors checkpoint. Pass one of those, or a bundle."
            )
        if not isinstance(original, Safetensors):
            raise SparkportError(f"{source} is quantised itself. Pass the original model as --source.")
        self.reader, self.source = reader, original

    @cached_property
    def counterparts(self) -> list[Counterpart]:
        return find_counterparts(self.reader, self.source, self.source_config)

    def check_packed_modules(self) -> Finding:
        """Check that every module is stored as the config declares, and that the quantised ones decode to finite
        values.
        """
        shapes = {segment.name: segment.shape for found in self.counterparts for segment in found.segments}
        problems = []
        for name, shape in track(shapes.items(), "Packed modules"):
            module, packed = name.removesuffix(".weight"), self.reader.is_packed(name)
            try:
                if packed and not _finite(self.reader.tensor(name, shape).flat()):
                    problems.append(f"{module} decodes to NaN or infinity.")
                is_matrix = packed or (len(shape) == 2 and module != name)
                if is_matrix and (departure := self.reader.departure(module, shape)):
                    problems.append(f"{module} {departure}.")
            except SparkportError as error:
                problems.append(str(error))
        if not any(map(self.reader.is_packed, self.reader.names())):
            problems.append("The config declares quantisation, but no module is quantised.")
        return Finding(sum(map(self.reader.is_packed, shapes)), tuple(dict.fromkeys(problems)))

    def check_other_tensors(self) -> Finding:
        """Check that every tensor that is not quantised has the type and the bits that it has in the source."""
        claimed = {segment.name for found in self.counterparts for segment in found.segments}
        strays = [name for name in self.reader.names() if name not in claimed and not name.endswith("inv_freq")]
        problems = [f"{name} is not in the source." for name in strays]
        for found in track(self.counterparts, "Unpacked tensors"):
            try:
                problems += self._differences(found)
            except SparkportError as error:
                problems.append(str(error))
        if self._lost_its_head():
            problems.append("The source has a head of its own, lm_head.weight, and the packed checkpoint has none.")
        return Finding(sum(not self.reader.is_packed(name) for name in claimed), tuple(dict.fromkeys(problems)))

    def _differences(self, found: Counterpart) -> Iterator[str]:
        start = 0
        for segment in found.segments:
            offset, start = start - segment.rows.start, start + len(segment.rows)
            if self.reader.is_packed(segment.name):
                continue
            stored, expected = self.reader.tensor(segment.name, segment.shape), found.expected()
            if stored.shape != segment.shape:
                yield f"{segment.name} is {list(stored.shape)}, and the source needs {list(segment.shape)}."
            elif stored.dtype != expected.dtype and stored.dtype.name != self._cast_to:
                yield f"{segment.name} is {stored.dtype}, and {expected.dtype} in the source."
            elif not all(
                stored.flat().read(rows).tobytes()
                == expected.read(range(rows.start + offset, rows.stop + offset)).astype(stored.dtype).tobytes()
                for rows in stored.flat().blocks(segment.rows)
            ):
                yield f"{segment.name} differs from the source."

    @cached_property
    def _cast_to(self) -> Any:
        """The type that the config declares, to which mlx-lm's converter casts the few tensors of other types."""
        keys = self.source_config | _text_keys(self.source_config)
        return isinstance(self.reader, MlxReader) and (keys.get("torch_dtype") or keys.get("dtype"))

    def _lost_its_head(self) -> bool:
        """Return whether a converter dropped a distinct head because the config says tied.

        Transformers would use it.
        """
        tables = [self.source.tensor(name) for name in self.source.names() if key_of(name) in (HEAD, EMBEDDING)]
        if len(tables) < 2 or HEAD in map(key_of, self.reader.names()):
            return False
        return len({table.digest(range(table.shape[0])) for table in tables}) > 1


def _config(files: Files) -> dict[str, Any]:
    config = config_of(files)
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise SparkportError(f"The config.json of {files.location} has no model_type. Put the model's own there.")
    return config


def _text_keys(config: dict[str, Any]) -> dict[str, Any]:
    return config["text_config"] if isinstance(config.get("text_config"), dict) else {}


def _finite(tensor: Tensor) -> bool:
    return all(np.isfinite(tensor.read(rows)).all() for rows in tensor.blocks(range(tensor.shape[0])))
