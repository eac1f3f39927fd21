"""Find the model that a bundle was made from."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from sparkport.export.weights import tensor_names
from sparkport.models.checkpoint import Checkpoint, Source
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Provenance
from sparkport.runtime.errors import SparkportError


class LazySource:
    """A model that is opened only when it is needed."""

    def __init__(self, requested: Source, opener: Callable[[], Checkpoint]) -> None:
        self.requested, self._open = requested, opener

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self._open()

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.checkpoint)


def source_for(bundle: Bundle, requested: Source) -> LazySource:
    """Return the model that the user names, which is checked at once, or else the one that the manifest names."""
    found = _find(bundle, requested) if requested.named or requested.revision or requested.adapter else None
    return LazySource(requested, lambda: found or _find(bundle, requested))


def _find(bundle: Bundle, requested: Source) -> Checkpoint:
    """Open the bundle's source model, and check that it has the recorded hash."""
    recorded = bundle.manifest.source
    source = _completed(requested, recorded)
    try:
        checkpoint = open_checkpoint(source)
    except SparkportError as error:
        if source == requested:
            raise
        where = " with the adapter ".join(filter(None, (source.model or source.config, source.adapter)))
        flags = "--model" + " and --revision" * bool(source.revision) + " and --adapter" * bool(source.adapter)
        raise SparkportError(f"The bundle's source, {where}, cannot be opened: pass it with {flags}. {error}") from None
    names = tensor_names(bundle.spec, bundle.settings)
    if checkpoint.spec != bundle.spec or checkpoint.fingerprint(names) != recorded.sha256:
        raise SparkportError(
            f"{checkpoint.name} is not the model that {bundle.folder.name} was made from: their hashes differ. "
            f"Pass the original {recorded.name} with --model{' and --adapter' * bool(recorded.adapter)}, "
            "or build the bundle again."
        )
    return checkpoint


def _completed(requested: Source, recorded: Provenance) -> Source:
    """Fill in from the manifest whatever the user left out. Its commit applies only to its own repository."""
    source = requested.replace(adapter=requested.adapter or recorded.adapter)
    if not requested.named:
        source = source.replace(model=recorded.model, config=recorded.config, weights=recorded.weights)
    name = source.weights or source.model or ""
    if name == (recorded.weights or recorded.model) and not Path(name).exists():
        return source.replace(revision=requested.revision or recorded.revision)
    return source
