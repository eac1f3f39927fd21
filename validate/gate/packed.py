"""Check an MLX or compressed-tensors checkpoint against its own config and against the model it was made from."""

from dataclasses import dataclass

import numpy as np

from sparkport.models.checkpoint import Checkpoint
from sparkport.models.formats.packed import PackedReader
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import track


@dataclass(frozen=True)
class Finding:
    checked: int
    problems: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.problems


def check_packed_modules(checkpoint: Checkpoint) -> Finding:
    """Every module is stored as the config declares, and every quantised one decodes to finite values."""
    reader = _packed_reader(checkpoint)
    checked, problems = 0, []
    for stored, names in track(_stored_tensors(checkpoint).items(), "Packed modules"):
        module, shape = stored.rpartition(".")[0], checkpoint.places[names[0]].shape
        try:
            if reader.is_packed(stored):
                checked += 1
                for name in names:
                    for rows in checkpoint.blocks(name):
                        checkpoint.raw(name, rows)
            if len(shape) == 2 and (departure := reader.departure(module, shape)):
                problems.append(f"{module} {departure}.")
        except SparkportError as error:
            problems.append(str(error))
    if not checked:
        problems.append("The config declares quantisation, but no module is quantised.")
    return Finding(checked, tuple(dict.fromkeys(problems)))


def check_other_tensors(checkpoint: Checkpoint, source: Checkpoint) -> Finding:
    """Every tensor that is not quantised has the type and the bits that it has in `source`."""
    reader = _packed_reader(checkpoint)
    ours, theirs = (model.spec.model_dump(exclude={"tied"}) for model in (checkpoint, source))
    differing = [field for field in ours if ours[field] != theirs[field]]
    if checkpoint.spec.tied and not source.spec.tied:  # the other way round, quantisers untie the head to round it
        differing.append("tied")
    if differing:
        return Finding(0, (f"The config differs from the source's in {', '.join(differing)}.",))
    plain = {stored: names for stored, names in _stored_tensors(checkpoint).items() if not reader.is_packed(stored)}
    source.require(name for names in plain.values() for name in names)
    problems = []
    for stored, names in track(plain.items(), "Unpacked tensors"):
        try:
            if difference := next(filter(None, (_difference(checkpoint, source, name) for name in names)), None):
                problems.append(f"{stored} {difference}.")
        except SparkportError as error:
            problems.append(str(error))
    return Finding(len(plain), tuple(dict.fromkeys(problems)))


def _packed_reader(checkpoint: Checkpoint) -> PackedReader:
    if not isinstance(checkpoint.reader, PackedReader):
        raise SparkportError(
            f"{checkpoint.name} is neither an MLX nor a compressed-tensors checkpoint. Pass one of those, or a bundle."
        )
    return checkpoint.reader


def _stored_tensors(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """The common names in each stored tensor."""
    tensors: dict[str, list[str]] = {}
    for name, place in checkpoint.places.items():
        if not (name == "head.weight" and checkpoint.spec.tied):
            stored = next((alias for alias in place.names if alias in checkpoint.reader), place.names[0])
            tensors.setdefault(stored, []).append(name)
    return tensors


def _difference(checkpoint: Checkpoint, source: Checkpoint, name: str) -> str | None:
    for rows in checkpoint.blocks(name):
        ours, theirs = checkpoint.raw(name, rows), source.raw(name, rows)
        if ours.dtype != theirs.dtype:
            return f"is {ours.dtype}, and {theirs.dtype} in the source"
        if not np.array_equal(ours.view(np.uint8), theirs.view(np.uint8)):
            return "differs from the source"
    return None
