"""Find the model that a bundle was made from."""

from collections.abc import Callable
from functools import cached_property

from sparkport.export.weights import tensor_names
from sparkport.models.checkpoint import Checkpoint, Source
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError


class LazySource:
    """A model that is opened only when it is needed."""

    def __init__(self, given: Source, opener: Callable[[], Checkpoint]) -> None:
        self.given, self._open = given, opener

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self._open()

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.checkpoint)


def source_for(bundle: Bundle, given: Source) -> LazySource:
    """The model that the user names, which is checked at once; else the manifest's."""
    found = _find(bundle, given) if given.named else None
    return LazySource(given, lambda: found or _find(bundle, given))


def _find(bundle: Bundle, given: Source) -> Checkpoint:
    """It must have the hash that the bundle recorded."""
    source = bundle.manifest.source
    try:
        recorded = source.model_dump(include=set(Source.model_fields))
        checkpoint = open_checkpoint(given if given.named else given.replace(**recorded))
    except SparkportError as error:
        if given.named:
            raise
        where = source.model or source.config
        raise SparkportError(f"The bundle's source, {where}, cannot be opened: pass it with --model. {error}") from None
    names = tensor_names(bundle.spec, bundle.settings)
    if checkpoint.spec != bundle.spec or checkpoint.fingerprint(names) != source.sha256:
        raise SparkportError(
            f"{checkpoint.name} is not the model that {bundle.folder.name} was made from: their hashes differ. "
            f"Pass the original {source.name} with --model, or build the bundle again."
        )
    return checkpoint
