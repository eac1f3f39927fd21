"""Find the tensor behind a common name among a checkpoint's stored ones, in whichever layout it has."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sparkport.models.architectures.places import BODIES, Place
from sparkport.models.formats.reader import FLOATS, Reader, Tensor
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.errors import SparkportError

_BODY = "|".join(map(re.escape, BODIES))
_LAYER_TENSOR = re.compile(rf"(?:{_BODY})layers\.(\d{{1,9}})\.(.*)")
_OUTER_TENSOR = re.compile(
    rf"(?:{_BODY}|language_model\.)(?:lm_head\.|norm\.|embedding_norm\.|embed_tokens|per_layer_).*"
)
EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_OWN_KV = tuple(f"self_attn.{module}." for module in ("k_proj", "v_proj", "k_norm", "v_norm"))
_CHECK = "Check that the config is the weights' own."


@dataclass(frozen=True)
class Located:
    """A common name's rows, as the stored tensors of `place` hold them."""

    place: Place
    names: list[str]
    tensors: list[Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.place.height, *self.place.shape[1:][-1:])

    @property
    def dtype(self) -> np.dtype:
        return self.tensors[0].dtype

    def blocks(self, rows: range) -> Iterator[range]:
        """Yield `rows` in pieces that fit the processor's cache, and that each lie within one expert."""
        step = len(self.place.rows)
        for start in range(rows.start // step * step, rows.stop, step):
            yield from self.tensors[0].blocks(range(max(start, rows.start), min(start + step, rows.stop)))

    def read(self, block: range) -> np.ndarray:
        expert, first = divmod(block.start, len(self.place.rows))
        tensor, rows = self._part(expert)
        return tensor.read(rows[first : first + len(block)])

    def digest(self) -> str:
        parts = map(self._part, range(max(self.place.experts, 1)))
        return " ".join(tensor.digest(rows) for tensor, rows in parts)

    def _part(self, expert: int) -> tuple[Tensor, range]:
        rows, shape = self.place.rows, self.place.shape
        if len(shape) < 3:
            return self.tensors[expert], rows
        return self.tensors[0], range(expert * shape[1] + rows.start, expert * shape[1] + rows.stop)


def locate(place: Place, reader: Reader, where: str) -> Located:
    """Fetch the shards of a place, and check that its tensors are there, whole and of the right shape."""
    layouts = ((layout, layout.stored(name)) for layout in (place, *place.others) for name in layout.names)
    layout, names = next((found for found in layouts if found[1][0] in reader), (place, [place.names[0]]))
    located = Located(layout, names, [_checked(name, layout.shape, reader, where) for name in names])
    if any(tensor.dtype != located.dtype for tensor in located.tensors):
        raise SparkportError(f"{where} stores the experts beside {names[0]} in different types. Convert it again.")
    return located


def refuse_strays(spec: Spec, places: dict[str, Place], reader: Reader, where: str) -> None:
    """Refuse a tensor that the config does not account for, since the maths would silently leave it out."""
    layouts = (layout for place in places.values() for layout in (place, *place.others))
    expected = {name for layout in layouts for name in layout.names}
    for name in sorted(name for name in reader.names() if EXPERT.sub("*", name) not in expected):
        if ".lora_" in name:
            raise SparkportError(
                f"{where} holds a LoRA adapter ({name}). Pass it as --adapter, and its base as --model."
            )
        if _would_matter(name, spec):
            raise SparkportError(f"{where} has a tensor, {name}, that its config does not account for. {_CHECK}")


def _would_matter(name: str, spec: Spec) -> bool:
    if not (match := _LAYER_TENSOR.fullmatch(name)):
        return bool(_OUTER_TENSOR.fullmatch(name))
    layer, tensor = int(match[1]), match[2]
    if layer >= spec.layers or tensor.endswith("rotary_emb.inv_freq"):
        return False
    # Gemma 4 was published with these in the layers that read another's K and V. transformers drops them too.
    return spec.sizes(layer).kv_from is None or not tensor.startswith(_OWN_KV)


def _checked(name: str, shape: tuple[int, ...], reader: Reader, where: str) -> Tensor:
    if name not in reader:
        raise SparkportError(f"{where} lacks the tensor {name}. {_CHECK}")
    tensor = reader.tensor(name, shape)
    if tensor.dtype not in FLOATS:
        raise SparkportError(
            f"{where} stores {name} as {tensor.dtype}, and its config does not say how to decode that. "
            "Pass the model in bf16, fp16 or fp32."
        )
    if (len(tensor.shape), len(shape)) == (3, 2) and tuple(size for size in tensor.shape if size > 1) == shape:
        # A convolution has an axis of one channel, in the middle for torch and at the end for MLX.
        taps = tensor.read(range(shape[0])).reshape(shape)
        return Tensor(shape, tensor.dtype, lambda rows: taps[rows.start : rows.stop])
    if tensor.shape != shape:
        raise SparkportError(
            f"{where} has {name} of shape {list(tensor.shape)}, but its config needs {list(shape)}. {_CHECK}"
        )
    return tensor.flat()
