"""The one guard for every output: it may overwrite neither an input, nor a part of a bundle or a model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from sparkport.api.arguments import File, Files, SourceFlags, paths
from sparkport.models.checkpoint import Source
from sparkport.runtime.bundle.bundle import MANIFEST, is_bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import RECORDS, check_writable
from sparkport.runtime.text import read_json

Input = Files | Source | SourceFlags

_SOURCE_FIELDS = ("model", "config", "weights", "adapter")
_MODEL_FILES = (
    *("*.safetensors", "*/*.safetensors", "*.index.json", "*.gguf", "*model*.bin", "*.py"),
    *("config.json", "*_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*"),
    *("merges.txt", "*.model", "*.tiktoken", "chat_template.*", "*/*.jinja"),
)


def guard_outputs(*files: File | None, folder: File | None = None, inputs: Iterable[Input] = ()) -> None:
    """Refuse `files` that cannot be written, and any that is, under whatever name, a file that must not be lost.

    `folder` is an output that is replaced whole. `inputs` are the command's arguments as they came: files, folders,
    bundles and the source's flags. A bundle stands for the model that it was made from too.
    """
    outputs = paths([file for file in files if file])
    input_paths = [name for item in inputs for name in _names(item)]
    for first, second in combinations(outputs, 2):
        if _same(first, second):
            raise SparkportError(f"Two outputs would be written to {first}. Give each a name of its own.")
    for output in outputs:
        check_writable(output)
        _refuse(output, [output], _around(output))
        if output.exists():
            _refuse(output, [output], _inputs(input_paths))
    for output in paths(folder):
        if is_bundle(output):
            _refuse(output, [file for file, _ in _bundle_files(output)], _inputs(input_paths))


def _refuse(output: Path, replaced: list[Path], kept: Iterable[tuple[Path, str]]) -> None:
    identities = {_identity(file) for file in replaced}
    for file, what in kept:
        if _identity(file) in identities:
            subject = f"{output} is" if file.absolute() == output.absolute() else f"Writing {output} replaces {file},"
            raise SparkportError(f"{subject} {what}, which would be lost. Choose another place for the output.")


def _identity(file: Path) -> object:
    """Return a value that is the same for every name and link of one file."""
    try:
        status = file.stat()
    except OSError:
        return file.parent.resolve() / file.name
    return (status.st_dev, status.st_ino) if status.st_ino else file.resolve()  # some network drives give no number


def _same(first: Path, second: Path) -> bool:
    return _identity(first) == _identity(second)


def _names(item: Input) -> list[Path]:
    fields = item.model_dump() if isinstance(item, Source) else item
    if isinstance(fields, Mapping):
        return paths([name for field in _SOURCE_FIELDS if isinstance(name := fields.get(field), File)])
    return paths(fields)


def _inputs(input_paths: Iterable[Path]) -> Iterator[tuple[Path, str]]:
    for path in input_paths:
        if is_bundle(path):
            yield from _bundle_files(path)
            yield from _inputs(name for name in _names(read_json(path / MANIFEST).get("source")) if not is_bundle(name))
        elif _is_model(path):
            yield from _model_files(path)
        elif path.suffix == ".gguf":  # it may be the first of several
            yield from ((file, "a file of the model") for file in path.parent.glob("*.gguf"))
        else:
            yield from ((file, "an input") for file in (path.rglob("*") if path.is_dir() else [path]) if file.exists())


def _around(output: Path) -> Iterator[tuple[Path, str]]:
    """Yield the files of any bundle or model that `output` lies in, whether or not the command reads it."""
    for place in {output.parent.resolve() / output.name, output.resolve()}:
        if _is_model(place.parent):
            yield from _model_files(place.parent)
        for folder in place.parents:
            if is_bundle(folder):
                yield from _bundle_files(folder)
            if folder.name.startswith("models--") and (folder / "snapshots").is_dir():
                yield place, "part of Hugging Face's cache"


def _bundle_files(folder: Path) -> Iterator[tuple[Path, str]]:
    listed = read_json(folder / MANIFEST).get("files")
    for name in (MANIFEST, *RECORDS, *(listed if isinstance(listed, dict) else ())):
        yield folder / name, "a file of the bundle"


def _is_model(folder: Path) -> bool:
    with suppress(OSError):
        weights = any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "*model*.bin"))
        return weights and any((folder / name).exists() for name in ("config.json", "adapter_config.json"))
    return False


def _model_files(folder: Path) -> Iterator[tuple[Path, str]]:
    return ((file, "a file of the model") for pattern in _MODEL_FILES for file in folder.glob(pattern))
