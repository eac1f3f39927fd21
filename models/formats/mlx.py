"""MLX affine checkpoints: value = code × scale + bias, with a scale and a bias for each group of inputs."""

from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from sparkport.models.formats.packed import PackedReader, rounded, unpack
from sparkport.models.formats.reader import Shape, Tensor, flat_shape
from sparkport.models.formats.safetensors import Safetensors
from sparkport.runtime.schema import Record

_FIX = "Only affine MLX quantisation is supported: pass such a conversion, or the original model."


class _Scheme(Record):
    bits: Literal[2, 3, 4, 5, 6, 8] = 4
    group_size: PositiveInt = 64
    mode: Literal["affine"] | None = None

    def __str__(self) -> str:
        return f"{self.bits} bits in groups of {self.group_size}"


class MlxReader(PackedReader):
    scales = "scales"
    companions = ("biases",)

    def __init__(self, plain: Safetensors, where: str, quantization: dict[str, Any]) -> None:
        super().__init__(plain, where)
        what = f"The quantization of {where}"
        entries = {key: value for key, value in quantization.items() if isinstance(value, bool | dict)}
        self._default = _Scheme.parse({key: v for key, v in quantization.items() if key not in entries}, what, _FIX)
        self._listed: dict[str, _Scheme | None] = {}
        for module, entry in entries.items():
            if isinstance(entry, dict):
                self._listed[module] = _Scheme.parse(entry, f"{what}, {module}", _FIX)
            else:
                self._listed[module] = self._default if entry else None
        widths = sorted({scheme.bits for scheme in (self._default, *self._listed.values()) if scheme})
        self.quantised = f"MLX, {' and '.join(map(str, widths))} bits"

    def decoded(self, module: str, shape: Shape) -> Tensor:
        *outer, width = shape
        # Like mlx-lm, go by the shapes of a module that the config does not list.
        scheme = self._listed.get(module) or self._stored_scheme(module, width)
        if width % scheme.group_size or width * scheme.bits % 32:
            raise self.malformed(module, f"has {width} inputs, which do not divide into {scheme}")
        codes = self.part(f"{module}.weight", (*outer, width * scheme.bits // 32), np.uint32)
        scales, biases = (
            self.part(f"{module}.{name}", (*outer, width // scheme.group_size)) for name in ("scales", "biases")
        )

        @np.errstate(all="ignore")
        def read(rows: range) -> np.ndarray:
            groups = unpack(codes.read(rows), scheme.bits, width).reshape(len(rows), -1, scheme.group_size)
            scale, bias = (tensor.read(rows).astype(np.float32)[..., None] for tensor in (scales, biases))
            return rounded(rounded(groups * scale, scales.dtype) + bias, scales.dtype).reshape(len(rows), width)

        return Tensor(flat_shape(shape), np.dtype(np.float32), read)

    def departure(self, module: str, shape: Shape) -> str | None:
        stored = self._stored_scheme(module, shape[-1]) if self.is_packed(f"{module}.weight") else None
        # The converter does not record the modules that it leaves alone.
        declared = self._listed.get(module, self._default if stored else None)
        if str(stored) == str(declared):
            return None
        return f"is stored as {stored or 'floats'} but declared as {declared or 'floats'}"

    def _stored_scheme(self, module: str, width: int) -> _Scheme:
        words, groups = (self.plain.tensor(f"{module}.{name}").shape[-1] for name in ("weight", "scales"))
        found = {"bits": words * 32 // width, "group_size": width // max(1, groups)}
        return _Scheme.parse(found, f"{module} in {self.where}", "Check that the config belongs to these weights.")
