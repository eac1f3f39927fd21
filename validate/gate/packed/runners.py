"""Run a packed checkpoint as its decoded weights, and its source beside it, both in fp32 transformers."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import psutil

from sparkport.models.architectures import ARCHITECTURES, read_architecture
from sparkport.models.formats.names import outside_the_text_model
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.models.tokenizer.reader import read_generation, read_tokenizer
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import track
from sparkport.validate.gate.expected import reference_answer
from sparkport.validate.gate.packed.packing import Packing
from sparkport.validate.gate.replies import Answer

if TYPE_CHECKING:
    from sparkport.models.modeling.whole_model import WholeModel

_TIED = ("tied", "tie_word_embeddings")


class Runner(Protocol):
    def logits(self, ids: Sequence[int]) -> np.ndarray: ...
    def generate(self, ids: Sequence[int], max_tokens: int, stop: Collection[int]) -> list[int]: ...


Runners: TypeAlias = "_ByLayer | _Whole"
"""A runner's `settings` are what the two configs say of the maths: first the packed one's, then the source's."""


def runners_for(packing: Packing) -> Runners:
    what = f"The config of {packing.source_files.location}"
    try:
        read_architecture(packing.source_config, what).spec(what)
    except SparkportError:
        family = ARCHITECTURES.get(packing.source_config["model_type"])
        if family is None or family.in_transformers:
            return _Whole(packing)
    return _ByLayer(packing)


def differing_settings(runners: Runners) -> list[str]:
    ours, theirs = runners.settings
    # Quantisers untie the head to round it. The other way round, a trained head would be lost.
    untied = [key for key in _TIED if theirs.get(key) and not ours.get(key)]
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key) and key not in untied]


class _ByLayer:
    """A runner for the families that sparkport exports, which needs the memory of one layer."""

    def __init__(self, packing: Packing) -> None:
        self._packed, self._source = (
            Reference(open_checkpoint(files.location)) for files in (packing.files, packing.source_files)
        )
        self.tokenizer = self._packed.checkpoint.tokenizer()
        self.settings = self._packed.checkpoint.spec.model_dump(), self._source.checkpoint.spec.model_dump()

    def packed(self) -> tuple[Runner, list[str]]:
        """Load the packed model, and list any tensors that are missing."""
        try:
            self._packed.checkpoint.require(self._packed.checkpoint.places)
        except SparkportError as error:
            return self._packed, [str(error)]
        return self._packed, []

    def answers(self, stop: tuple[int, ...]) -> Answer:
        """Return a function that answers a chat with the original checkpoint."""
        return partial(reference_answer, self._source, stop)


class _Whole:
    """A runner for any other model. Only one of the two checkpoints is in memory at a time."""

    def __init__(self, packing: Packing) -> None:
        if not all(map(find_spec, ("torch", "transformers"))):
            raise SparkportError("This gate needs torch and transformers. Run `pip install 'sparkport[reference]'`.")
        from sparkport.models.modeling.whole_model import text_settings

        self._packing, files, config = packing, packing.files, packing.config
        theirs = text_settings(packing.source_config, packing.source_files.location)
        self.settings = text_settings(config, files.location), theirs
        self.tokenizer = read_tokenizer(files, config, partial(read_generation, files, config), any_family=True)
        self._tensors = [found for found in packing.counterparts if not outside_the_text_model(found.name)]
        needed, free = sum(4 * math.prod(t.original.shape) for t in self._tensors), psutil.virtual_memory().available
        if needed > free:
            raise SparkportError(
                f"{packing.name} runs whole in fp32, which takes {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB "
                "are free. Close other programs, or gate it on a larger machine."
            )

    def packed(self) -> tuple[Runner, list[str]]:
        tensors = {found.name: found.decoded(self._packing.reader) for found in track(self._tensors, "Decoding")}
        model = _whole_model(self._packing.config, tensors, self._packing.name)
        return model, [f"{name} is missing, or not of the shape that the config needs." for name in model.missing]

    def answers(self, stop: tuple[int, ...]) -> Answer:
        source = self._packing.source
        stored = {found.name: found.original for found in self._tensors if found.name in source}
        tensors = {name: tensor.read(range(tensor.shape[0])).astype(np.float32) for name, tensor in stored.items()}
        model = _whole_model(self._packing.source_config, tensors, self._packing.source_files.location)
        return lambda reply, _: model.generate(reply.prompt, reply.case.max_tokens, stop)


def _whole_model(config: dict[str, Any], tensors: dict[str, np.ndarray], what: str) -> "WholeModel":
    from sparkport.models.modeling.whole_model import WholeModel

    return WholeModel(config, tensors, what)
