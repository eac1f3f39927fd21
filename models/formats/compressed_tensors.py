"""compressed-tensors checkpoints with integer weights: value = (code − zero) × scale."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, ConfigDict, Field, model_validator

from sparkport.models.formats.packed import PackedReader, rounded, unpack
from sparkport.models.formats.reader import Shape, Tensor, flat_shape
from sparkport.models.formats.safetensors import Safetensors
from sparkport.runtime.schema import Record

_FIX = "Only packed or int8 integer weights are supported: pass such a checkpoint, or the original model."

_EMBEDDING = re.compile(r"(embed\w*|wte|wpe)$")
_ROUTER = re.compile(r"\.(gate|router|router\.layer)$")

Rows = Callable[[range], np.ndarray]


def _compiles(target: str) -> str:
    try:
        re.compile(target[3:] if target.startswith("re:") else "")
    except re.error as error:
        raise ValueError(f"{target!r} is not a regular expression: {error}") from None
    return target


_Target = Annotated[str, AfterValidator(_compiles)]
_Format = Literal["pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"]


class _Section(Record):
    # The other keys record how the scales were found. A tensor that one of them adds is refused as a stray.
    model_config = ConfigDict(extra="ignore")


class _Weights(_Section):
    type: Literal["int"] = "int"
    num_bits: Annotated[int, Field(ge=2, le=8)] = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group"] | None = None
    group_size: int | None = None

    @model_validator(mode="after")
    def _grouped(self) -> Self:
        if self.strategy == "group" and (self.group_size or 0) <= 0:
            raise ValueError("the group strategy needs a group_size")
        return self

    def scale_shape(self, shape: Shape) -> Shape:
        if self.group_size and self.group_size > 0 and self.strategy in (None, "group"):
            return (*shape[:-1], -(-shape[-1] // self.group_size))
        return (*shape[:-1], 1) if self.strategy == "channel" or self.group_size == -1 else (1,)


class _Group(_Section):
    targets: list[_Target]
    weights: _Weights | None = None
    format: _Format | None = None
    input_activations: Any = None
    output_activations: Any = None


class _Sparsity(_Section):
    format: Literal["dense"] = "dense"


class _Config(_Section):
    config_groups: dict[str, _Group]
    format: _Format
    quantization_status: Literal["compressed", "frozen"] = "compressed"
    ignore: list[_Target] | None = None
    kv_cache_scheme: Any = None
    sparsity_config: _Sparsity | None = None
    transform_config: Annotated[dict, Field(max_length=0)] | None = None


class CompressedTensorsReader(PackedReader):
    scales = "weight_scale"
    companions = (
        *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
        *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    )

    def __init__(self, plain: Safetensors, where: str, quantization: dict[str, Any]) -> None:
        super().__init__(plain, where)
        self._config = _Config.parse(quantization, f"The quantization_config of {where}", _FIX)
        groups = self._config.config_groups.values()
        widths = sorted({group.weights.num_bits for group in groups if group.weights})
        self.quantised = f"compressed-tensors, {' and '.join(map(str, widths))} bits"
        if self._config.kv_cache_scheme or any(g.input_activations or g.output_activations for g in groups):
            self.quantised += "; its rounding of activations is left out"

    def names(self) -> list[str]:
        return [name for name in super().names() if not name.endswith((".k_scale", ".v_scale"))]

    def decoded(self, module: str, shape: Shape) -> Tensor:
        group = self._group(module)
        if group is None or group.weights is None:
            raise self.malformed(module, "has scales, but no entry of config_groups covers it")
        scheme = group.weights
        scales = self.part(f"{module}.weight_scale", scheme.scale_shape(shape))
        codes, zeros = self._codes(module, shape, scheme), self._zeros(module, scheme.scale_shape(shape), scheme)
        columns = self._column_groups(module, shape[-1], scheme, scales.shape[-1])

        @np.errstate(all="ignore")
        def read(rows: range) -> np.ndarray:
            own = rows if len(scales.shape) == 2 else range(1)
            scale, zero = (
                part.astype(np.float32).reshape(len(own), -1).take(columns, axis=1)
                for part in (scales.read(own), zeros(own))
            )
            return rounded((codes(rows) - zero) * scale, scales.dtype)

        return Tensor(flat_shape(shape), np.dtype(np.float32), read)

    def departure(self, module: str, shape: Shape) -> str | None:
        group = self._group(module)
        if group is None or group.weights is None:
            return None
        if not self.is_packed(f"{module}.weight"):
            return f"is stored as floats but declared as {group.weights.num_bits} bits"
        declared = group.format or self._config.format
        in_words = f"{module}.weight_packed" in self.plain
        if declared != "mixed-precision" and in_words != (declared == "pack-quantized"):
            return f"is stored {'packed' if in_words else 'a byte a value'} but declared as {declared}"
        return None

    def _group(self, module: str) -> _Group | None:
        """Return a module's config group.

        As in the library, its name wins over a pattern, and a pattern over a class.
        """
        kind = "Embedding" if _EMBEDDING.search(module) else "Linear"
        if _ROUTER.search(module) and not self.is_packed(f"{module}.weight"):
            kind = "a class of its own"

        def rank(target: str) -> int:
            pattern = target.startswith("re:") and re.match(target[3:], module)
            return 3 if target == module else 2 if pattern else int(target == kind)

        if any(map(rank, self._config.ignore or ())):
            return None
        ranked = [(rank(target), group) for group in self._config.config_groups.values() for target in group.targets]
        best, group = max(ranked, key=lambda pair: pair[0], default=(0, None))
        return group if best else None

    def _codes(self, module: str, shape: Shape, scheme: _Weights) -> Rows:
        if f"{module}.weight_packed" not in self.plain:
            return self.part(f"{module}.weight", shape, np.int8).read
        original = (
            self.part(f"{module}.weight_shape", (len(shape),), np.int64, np.int32).read(range(len(shape))).tolist()
        )
        if tuple(original) != shape:
            raise self.malformed(f"{module}.weight_shape", f"is {original}, but the config needs {list(shape)}")
        words = self.part(f"{module}.weight_packed", (*shape[:-1], _words(shape[-1], scheme)), np.int32)
        return lambda rows: _signed(words.read(rows), scheme, shape[-1])

    def _zeros(self, module: str, shape: Shape, scheme: _Weights) -> Rows:
        name = f"{module}.weight_zero_point"
        if name not in self.plain:
            if not scheme.symmetric:
                raise self.malformed(module, "is declared asymmetric but has no weight_zero_point")
            return lambda rows: np.zeros((len(rows), *flat_shape(shape)[1:]), np.int8)
        if self.plain.tensor(name).dtype == np.int8:
            zeros: Rows = self.part(name, shape, np.int8).read
        else:
            outer, height = shape[:-2], shape[len(shape[:-2])]
            each = _words(height, scheme)
            words = self.part(name, (*outer, each, *shape[len(outer) + 1 :]), np.int32)

            def of_expert(expert: int, start: int, stop: int) -> np.ndarray:
                # Packed along the output axis, where every 32 rows start on a word.
                first, skipped = start // 32 * 32, expert * each
                block = words.read(range(skipped + _words(first, scheme), skipped + _words(stop, scheme)))
                return _signed(block.reshape(len(block), -1).T, scheme, stop - first).T[start - first :]

            def zeros(rows: range) -> np.ndarray:
                tops = range(rows.start // height * height, rows.stop, height)
                return np.concatenate(
                    [of_expert(top // height, max(rows.start - top, 0), min(rows.stop - top, height)) for top in tops]
                )

        if scheme.symmetric and zeros(range(flat_shape(shape)[0])).any():
            raise self.malformed(module, "is declared symmetric but has zero points")
        return zeros

    def _column_groups(self, module: str, width: int, scheme: _Weights, groups: int) -> np.ndarray:
        name = f"{module}.weight_g_idx"
        if name not in self.plain:
            return np.arange(width) // (scheme.group_size or width) if groups > 1 else np.zeros(1, int)
        columns = self.part(name, (width,), np.int32, np.int64).read(range(width))
        if columns.min() < 0 or columns.max() >= groups:
            raise self.malformed(name, "names a group that does not exist")
        return columns


def _words(count: int, scheme: _Weights) -> int:
    return -(-count * scheme.num_bits // 32)


def _signed(words: np.ndarray, scheme: _Weights, count: int) -> np.ndarray:
    return unpack(words, scheme.num_bits, count).astype(np.int16) - (1 << (scheme.num_bits - 1))
