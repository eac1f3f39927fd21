"""Find the model that a bundle was made from."""

from pathlib import Path

from export.weights import tensor_names
from models.checkpoint import Checkpoint
from models.source import open_checkpoint
from runtime.bundle import Bundle
from runtime.errors import SparkportError


def find_source(
    bundle: Bundle, model: str | None = None, config: Path | None = None, weights: Path | None = None
) -> Checkpoint:
    """The model that is named, else the one in the manifest. Either must have the hash that the bundle recorded."""
    source = bundle.manifest.source
    if model or config or weights:
        checkpoint = open_checkpoint(model, config=config, weights=weights)
    else:
        try:
            checkpoint = open_checkpoint(source.model, config=source.config, weights=source.weights)
        except SparkportError as error:
            where = source.model or source.config
            raise SparkportError(
                f"The bundle's source, {where}, cannot be opened: pass it with --model. {error}"
            ) from None
    names = tensor_names(bundle.spec, bundle.settings)
    if checkpoint.spec != bundle.spec or checkpoint.fingerprint(names) != source.sha256:
        raise SparkportError(
            f"{checkpoint.name} is not the model that {bundle.folder.name} was made from: their hashes differ. "
            f"Pass the original {source.name} with --model, or build the bundle again."
        )
    return checkpoint
