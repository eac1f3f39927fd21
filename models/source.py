"""Open a model in the form in which its user holds it."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.checkpoint import Checkpoint, Origin
from models.files import Files, Folder, HubRepository, refuse_pointer
from models.formats.compressed_tensors import CompressedTensorsStore
from models.formats.mlx import MlxStore
from models.formats.safetensors import Safetensors, no_model
from models.formats.seeded import SeededStore
from models.formats.store import Store
from runtime.errors import SparkportError
from runtime.progress import note
from runtime.text import read_json

if TYPE_CHECKING:
    from runtime.vocabulary import Vocabulary

DEFAULT_MODEL = "XHToken/Spark-X2.5-1.7B"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_checkpoint(
    model: str | Path | None = None, *, config: str | Path | None = None, weights: str | Path | None = None
) -> Checkpoint:
    """`model` is a Hugging Face id, a folder or a GGUF file. `config` without `weights` gives random weights."""
    if model is not None and (config or weights):
        raise SparkportError("Both --model and --config or --weights name the model. Pass one or the other.")
    try:
        if config is not None:
            checkpoint = _open_parts(_absolute(config), weights)
        else:
            checkpoint = _open_whole(str(weights or (DEFAULT_MODEL if model is None else model)))
    except OSError as error:
        raise SparkportError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None
    if checkpoint.quantised:
        note(
            f"{checkpoint.name} is already quantised ({checkpoint.quantised}). The reference is its decoded weights. "
            "Rounding twice costs accuracy, so start from the original weights if you have them."
        )
    return checkpoint


def _open_whole(model: str) -> Checkpoint:
    if _is_gguf(model):
        return _open_gguf(model)
    files = _files(model)
    path = files.find("config.json")
    if path is None:
        raise no_model(files, "config.json")
    return _open_safetensors(files, Origin(model=files.location), read_json(path))


def _open_parts(path: Path, weights: str | Path | None) -> Checkpoint:
    path = path / "config.json" if path.is_dir() else path
    config = read_json(refuse_pointer(path))
    if weights is None:
        name = path.parent.name if path.name == "config.json" else path.stem
        return Checkpoint(f"{name}-random", Origin(config=str(path)), config, SeededStore, lambda: None)
    if _is_gguf(str(weights)):
        raise SparkportError(f"{weights} is a GGUF file, which has its config inside. Pass it alone, as --model.")
    files = _files(str(weights))
    return _open_safetensors(files, Origin(config=str(path), weights=files.location), config)


def _open_safetensors(files: Files, origin: Origin, config: Any) -> Checkpoint:
    def vocabulary() -> "Vocabulary | None":
        from models.tokenizer import read_vocabulary

        return read_vocabulary(files, config)

    return Checkpoint(Path(files.location).name, origin, config, lambda: _store(files, config), vocabulary)


def _store(files: Files, config: dict[str, Any]) -> Store:
    plain, where = Safetensors(files), files.location
    declared = config.get("quantization") or config.get("quantization_config") or config.get("compression_config")
    if not declared:
        return plain
    method = declared.get("quant_method") if isinstance(declared, dict) else "an unknown method"
    if method == "compressed-tensors":
        return CompressedTensorsStore(plain, where, declared)
    if method is None and "bits" in declared:
        return MlxStore(plain, where, declared)
    raise SparkportError(
        f"{where} is quantised with {method or 'an unknown method'}, which sparkport cannot decode. "
        "Pass the original model, or one in GGUF, MLX or compressed-tensors form."
    )


def _is_gguf(model: str) -> bool:
    path = _absolute(model)
    if path.is_file():  # by its content too, since Ollama and the Hub's cache keep files without a suffix
        with refuse_pointer(path).open("rb") as file:
            if file.read(4) == b"GGUF":
                return True
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def _open_gguf(model: str) -> Checkpoint:
    from models.formats.gguf.config import read_config
    from models.formats.gguf.store import GgufStore
    from models.formats.gguf.tokenizer import read_vocabulary

    path, on_hub = _absolute(model), re.fullmatch(rf"({_HUB_ID.pattern})/(.+)", model)
    if path.is_file():
        store, origin = GgufStore(Folder(path.parent), path.name), Origin(model=str(path))
    elif on_hub and not path.parent.is_dir():
        store, origin = GgufStore(HubRepository(on_hub[1]), on_hub[2]), Origin(model=model)
    else:
        raise SparkportError(f"There is no file {path}. Check the path.")
    name, config = Path(store.name).name, read_config(store)
    return Checkpoint(name, origin, config, lambda: store, lambda: read_vocabulary(store.metadata, store.where))


def _files(model: str) -> Files:
    path = _absolute(model)
    if model and path.is_dir():
        return Folder(path)
    if path.is_file():
        raise SparkportError(f"{path} is a file, and not a GGUF one. Pass the model's folder: {path.parent}")
    if not _HUB_ID.fullmatch(model):
        raise SparkportError(
            f"There is no folder or file {model!r}, and it is not a Hugging Face id (owner/name). Check the path."
        )
    return HubRepository(model)


def _absolute(path: str | Path) -> Path:
    # Links stay unresolved: in the Hub's cache they lead to nameless blobs, away from their neighbours.
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
