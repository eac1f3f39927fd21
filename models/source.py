"""Open a model in the form in which its user holds it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sparkport.models.adapter.config import CONFIG as ADAPTER_CONFIG
from sparkport.models.adapter.merged import Adapter, MergedReader
from sparkport.models.architectures import read_architecture
from sparkport.models.checkpoint import Checkpoint, Source
from sparkport.models.files import HUB_ID, Files, Folder, HubRepository, absolute, open_files, refuse_pointer
from sparkport.models.formats.compressed_tensors import CompressedTensorsReader
from sparkport.models.formats.gguf.config import read_config
from sparkport.models.formats.gguf.reader import GgufReader
from sparkport.models.formats.gguf.tokenizer import read_tokenizer as rebuild_tokenizer
from sparkport.models.formats.mlx import MlxReader
from sparkport.models.formats.mlx_gains import GainsLessOne
from sparkport.models.formats.reader import Reader
from sparkport.models.formats.safetensors import Safetensors, no_model
from sparkport.models.formats.seeded import SeededReader
from sparkport.models.tokenizer.reader import GENERATION, read_generation, read_tokenizer
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.progress import note
from sparkport.runtime.text import read_json

DEFAULT_MODEL = "XHToken/Spark-X2.5-1.7B"
_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class _Parts:
    name: str
    source: Source
    config: Any
    reader: Callable[[], Reader]
    tokenizer: Callable[[], Tokenizer | None]
    files: Files | None = None


def open_checkpoint(source: Source | str | Path) -> Checkpoint:
    """Open a Hugging Face id, a folder or a GGUF file. A `config` without `weights` gives random weights."""
    source = source if isinstance(source, Source) else Source(model=str(source))
    if source.model is not None and (source.config or source.weights):
        raise SparkportError("Both --model and --config or --weights name the model. Pass one or the other.")
    try:
        adapter = None if source.adapter is None else _open_adapter(source.adapter)
        parts = _base(source, adapter)
        commit = parts.files and parts.files.commit
        if source.revision is not None and not commit:
            raise SparkportError(
                f"--revision is for a Hugging Face repository, and {parts.name} is on this machine. Leave it out."
            )
        if adapter:
            parts = _adapted(parts, adapter)
        elif parts.files and not is_gguf(source.model or "") and parts.files.find(ADAPTER_CONFIG, optional=True):
            where = parts.files.location
            note(
                f"Warning: {where} also holds an adapter, which is not applied. "
                f"Unless the weights have it already, pass --adapter {where}"
            )
        found = parts.source.replace(revision=commit, trust_remote_code=source.trust_remote_code)
        checkpoint = Checkpoint(parts.name, found, parts.config, parts.reader, parts.tokenizer)
    except OSError as error:
        raise SparkportError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None
    if checkpoint.quantised:
        note(
            f"{checkpoint.name} is already quantised ({checkpoint.quantised}). The reference is its decoded weights. "
            "Rounding twice costs accuracy, so start from the original weights if you have them."
        )
    return checkpoint


def config_of(files: Files) -> Any:
    path = files.find("config.json")
    if path is None:
        raise no_model(files, "config.json")
    return read_json(path)


def reader_of(files: Files, config: dict[str, Any]) -> Reader:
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


def is_gguf(model: str) -> bool:
    path = absolute(model)
    if path.is_file():  # by its content too, since Ollama and the Hub's cache keep files without a suffix
        with refuse_pointer(path).open("rb") as file:
            if file.read(4) == b"GGUF":
                return True
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def _open_adapter(name: str) -> Adapter:
    on_hub = not absolute(name).exists() and re.fullmatch(rf"({HUB_ID.pattern})@(.+)", name)
    return Adapter(HubRepository(on_hub[1], on_hub[2]) if on_hub else open_files(name, what="adapter"))


def _base(source: Source, adapter: Adapter | None) -> _Parts:
    if source.config is not None:
        return _open_parts(absolute(source.config), source.weights, source.revision)
    if (model := source.weights or source.model) is not None:
        return _open_whole(model, source.revision)
    if adapter is None:
        return _open_default(source.revision)
    if not (named := adapter.config.base_model_name_or_path):
        raise SparkportError(f"{adapter.files.location} does not name its base model. Pass that as --model.")
    try:
        return _open_whole(named, source.revision or adapter.config.revision)
    except SparkportError as error:
        raise SparkportError(f"The adapter's base, {named}, cannot be opened: pass it with --model. {error}") from None


def _open_default(revision: str | None) -> _Parts:
    try:
        return _open_whole(DEFAULT_MODEL, revision)
    except SparkportError as error:
        raise SparkportError(
            f"No model was named, so the default was tried. {error} "
            f"To try a small one: sparkport build --model {_SMALL_MODEL}"
        ) from None


def _adapted(base: _Parts, adapter: Adapter) -> _Parts:
    if base.files is None:
        raise SparkportError(
            "An adapter needs the weights that it was trained on. Name them with --model or --weights."
        )
    config = adapter.resized(base.config)

    def reader() -> Reader:
        family = read_architecture(config, base.name)
        places = family.places(family.spec(base.name)).values()
        return MergedReader(base.reader(), adapter, places, config.get("tie_word_embeddings") is not False)

    def tokenizer() -> Tokenizer | None:
        """Return the adapter's tokenizer if one was saved with it, and else the base's."""
        has_settings = adapter.files.find(GENERATION, optional=True)
        generation = partial(read_generation, adapter.files if has_settings else base.files or adapter.files, config)
        return read_tokenizer(adapter.files, config, generation) or base.tokenizer()

    where, commit = adapter.files.location, adapter.files.commit
    name, source = (
        f"{base.name}+{Path(where).name}",
        base.source.replace(adapter=f"{where}@{commit}" if commit else where),
    )
    return replace(base, name=name, source=source, config=config, reader=reader, tokenizer=tokenizer)


def _open_whole(model: str, revision: str | None) -> _Parts:
    if is_gguf(model):
        return _open_gguf(model, revision)
    files = open_files(model, revision)
    return _open_safetensors(files, Source(model=files.location), config_of(files))


def _open_parts(path: Path, weights: str | None, revision: str | None) -> _Parts:
    path = path / "config.json" if path.is_dir() else path
    config = read_json(refuse_pointer(path))
    if weights is None:
        name = path.parent.name if path.name == "config.json" else path.stem
        return _Parts(f"{name}-random", Source(config=str(path)), config, SeededReader, lambda: None)
    if is_gguf(weights):
        raise SparkportError(f"{weights} is a GGUF file, which has its config inside. Pass it alone, as --model.")
    files = open_files(weights, revision)
    if isinstance(files, HubRepository):
        files.find("config.json")  # settles the commit
    return _open_safetensors(files, Source(config=str(path), weights=files.location), config)


def _open_safetensors(files: Files, source: Source, config: Any) -> _Parts:
    tokenizer = partial(read_tokenizer, files, config, partial(read_generation, files, config))
    return _Parts(
        Path(files.location).name, source, config, partial(_as_transformers_saves, files, config), tokenizer, files
    )


def _as_transformers_saves(files: Files, config: Any) -> Reader:
    reader = reader_of(files, config)
    return GainsLessOne(reader, Safetensors(files)) if str(config["model_type"]).startswith("qwen3_5") else reader


def _open_gguf(model: str, revision: str | None) -> _Parts:
    path, on_hub = absolute(model), re.fullmatch(rf"({HUB_ID.pattern})/(.+)", model)
    files: Files
    if path.is_file():
        files, name, source = Folder(path.parent), path.name, Source(model=str(path))
    elif on_hub and not path.parent.is_dir():
        files, name, source = HubRepository(on_hub[1], revision), on_hub[2], Source(model=model)
    else:
        raise SparkportError(f"There is no file {path}. Check the path.")
    reader = GgufReader(files, name)
    tokenizer = partial(rebuild_tokenizer, reader.metadata, reader.where)
    return _Parts(Path(reader.name).name, source, read_config(reader), lambda: reader, tokenizer, files)
