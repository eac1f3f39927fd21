"""Open a model in the form in which its user holds it."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from sparkport.models.checkpoint import Checkpoint, Source
from sparkport.models.files import Files, Folder, HubRepository, refuse_pointer
from sparkport.models.formats.compressed_tensors import CompressedTensorsReader
from sparkport.models.formats.gguf.config import read_config
from sparkport.models.formats.gguf.reader import GgufReader
from sparkport.models.formats.gguf.tokenizer import read_tokenizer as rebuild_tokenizer
from sparkport.models.formats.mlx import MlxReader
from sparkport.models.formats.reader import Reader
from sparkport.models.formats.safetensors import Safetensors, no_model
from sparkport.models.formats.seeded import SeededReader
from sparkport.models.tokenizer.reader import read_generation, read_tokenizer
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import note
from sparkport.runtime.text import read_json

DEFAULT_MODEL = "XHToken/Spark-X2.5-1.7B"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_checkpoint(source: Source | str | Path) -> Checkpoint:
    """`model` is a Hugging Face id, a folder or a GGUF file. `config` without `weights` gives random weights."""
    source = source if isinstance(source, Source) else Source(model=str(source))
    if source.model is not None and (source.config or source.weights):
        raise SparkportError("Both --model and --config or --weights name the model. Pass one or the other.")
    try:
        if source.config is not None:
            checkpoint = _open_parts(_absolute(source.config), source.weights)
        else:
            checkpoint = _open_whole(source.weights or (DEFAULT_MODEL if source.model is None else source.model))
    except OSError as error:
        raise SparkportError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None
    checkpoint.source = checkpoint.source.replace(trust_remote_code=source.trust_remote_code)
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
    return _open_safetensors(files, Source(model=files.location), read_json(path))


def _open_parts(path: Path, weights: str | Path | None) -> Checkpoint:
    path = path / "config.json" if path.is_dir() else path
    config = read_json(refuse_pointer(path))
    if weights is None:
        name = path.parent.name if path.name == "config.json" else path.stem
        return Checkpoint(f"{name}-random", Source(config=str(path)), config, SeededReader, lambda: None)
    if _is_gguf(str(weights)):
        raise SparkportError(f"{weights} is a GGUF file, which has its config inside. Pass it alone, as --model.")
    files = _files(str(weights))
    return _open_safetensors(files, Source(config=str(path), weights=files.location), config)


def _open_safetensors(files: Files, source: Source, config: Any) -> Checkpoint:
    tokenizer = partial(read_tokenizer, files, config, partial(read_generation, files, config))
    return Checkpoint(Path(files.location).name, source, config, partial(_reader, files, config), tokenizer)


def _reader(files: Files, config: dict[str, Any]) -> Reader:
    plain, where = Safetensors(files), files.location
    declared = config.get("quantization") or config.get("quantization_config") or config.get("compression_config")
    if not declared:
        return plain
    method = declared.get("quant_method") if isinstance(declared, dict) else "an unknown method"
    if method == "compressed-tensors":
        return CompressedTensorsReader(plain, where, declared)
    if method is None and "bits" in declared:
        return MlxReader(plain, where, declared)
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
    path, on_hub = _absolute(model), re.fullmatch(rf"({_HUB_ID.pattern})/(.+)", model)
    if path.is_file():
        reader, source = GgufReader(Folder(path.parent), path.name), Source(model=str(path))
    elif on_hub and not path.parent.is_dir():
        reader, source = GgufReader(HubRepository(on_hub[1]), on_hub[2]), Source(model=model)
    else:
        raise SparkportError(f"There is no file {path}. Check the path.")
    name, config = Path(reader.name).name, read_config(reader)
    return Checkpoint(name, source, config, lambda: reader, lambda: rebuild_tokenizer(reader.metadata, reader.where))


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
