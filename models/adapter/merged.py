"""A base model's tensors with an adapter merged in, as peft's merge_and_unload leaves them."""

from collections.abc import Iterable
from functools import cached_property, reduce
from typing import Any

from sparkport.models.adapter.changes import Change, read_changes
from sparkport.models.adapter.config import LoraConfig
from sparkport.models.architectures.places import Place
from sparkport.models.files import Files
from sparkport.models.formats.names import EMBEDDINGS, HEAD, bare
from sparkport.models.formats.reader import Reader, Shape, Tensor
from sparkport.models.locator import EXPERT
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import note

_TABLES = (*EMBEDDINGS, HEAD)
_FIX = "Pass the model that it was trained on as --model."


class Adapter:
    def __init__(self, files: Files) -> None:
        self.files = files
        self.config = LoraConfig.read(files)
        self.changes = read_changes(files, self.config)

    def resized(self, config: Any) -> Any:
        """Return the base's config, with room for the tokens that the adapter added."""
        saved = [change.saved for name in _TABLES if (change := self.changes.get(name)) and change.saved]
        if not saved or not isinstance(config, dict):
            return config
        if isinstance(config.get("text_config"), dict):
            return config | {"text_config": self.resized(config["text_config"])}
        return config | {"vocab_size": saved[0].shape[0]}


class MergedReader:
    def __init__(self, base: Reader, adapter: Adapter, places: Iterable[Place], may_be_tied: bool) -> None:
        self.quantised = base.quantised
        self._base, self._adapter, self._may_be_tied = base, adapter, may_be_tied
        # An adapter has transformers' names, and a checkpoint may keep experts and routers under others.
        self._elsewhere = {
            name: (place, layout)
            for place in places
            if bare(place.names[0]) in adapter.changes.keys() - set(_TABLES)
            for layout in (place, *place.others)
            for name in layout.names
        }

    def names(self) -> list[str]:
        return list(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def tensor(self, name: str, shape: Shape) -> Tensor:
        change, whole = self._adapter.changes.get(bare(name)), shape
        if found := self._elsewhere.get(EXPERT.sub("*", name)):
            place, layout = found
            change, whole = self._adapter.changes[bare(place.names[0])], place.shape
            if layout is not place:
                change = change.of_experts(place.rows, int(number[0]) if (number := EXPERT.search(name)) else 0)
        if bare(name) in _TABLES and not (change and self._adapter.config.copies(change.module)):
            change = self._shared_change(shape) or change
        base = (change and change.saved) or self._base.tensor(self._stored[name], shape)
        if change is None or (base.shape != shape and not change.saved):  # the caller blames the base for that
            return base
        wrong = f"has a tensor of {list(base.shape)}, and the base needs {list(shape)}" if base.shape != shape else None
        if fault := wrong or change.fault(whole):
            raise SparkportError(f"For {change.module}, the adapter {self._adapter.files.location} {fault}. {_FIX}")
        return change.on(base)

    @cached_property
    def _stored(self) -> dict[str, str]:
        """The base's name for each tensor. A tied table that the adapter parts in two gets its other name too."""
        stored, changes = {name: name for name in self._base.names()}, self._adapter.changes
        if len(self._tables) == 1 and self._may_be_tied:
            table = self._tables[0]
            if any(self._adapter.config.copies(changes[name].module) for name in _TABLES if name in changes):
                stored["model.embed_tokens.weight" if bare(table) == HEAD else HEAD] = table
        known = {*map(bare, stored), *(_TABLES if self._may_be_tied else EMBEDDINGS)}
        patterns = {EXPERT.sub("*", name) for name in stored}
        known |= {bare(place.names[0]) for name, (place, _) in self._elsewhere.items() if name in patterns}
        if stray := next((name for name in changes if name not in known), None):
            raise SparkportError(
                f"The adapter {self._adapter.files.location} changes {stray}, which its base does not have. {_FIX}"
            )
        return stored

    @cached_property
    def _tables(self) -> list[str]:
        return [name for name in self._base.names() if bare(name) in _TABLES]

    def _shared_change(self, shape: Shape) -> Change | None:
        """Return the joint change of a tied embedding and head, which are one table."""
        changes = [self._adapter.changes[name] for name in _TABLES if name in self._adapter.changes]
        changes = [change for change in changes if not self._adapter.config.copies(change.module)]
        if not changes or not self._may_be_tied:
            return None
        if len(self._tables) > 1:
            tables = [self._base.tensor(name, shape) for name in self._tables]
            if len({table.digest(range(table.shape[0])) for table in tables}) > 1:
                return None
        if any(change.products for change in changes):
            note(
                "Warning: the adapter has a LoRA on a tied embedding or head. As in peft's merge, both get the change, "
                "so the model differs from the adapter run unmerged."
            )
        return reduce(Change.joined, changes)
