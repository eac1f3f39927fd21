"""What a package says of itself. Reading it needs neither onnx nor genai."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Literal

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import (
    Calibration,
    FileName,
    FileRecord,
    Manifest,
    Provenance,
    SecondTokens,
    Settings,
)
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.files import cache_entry, file_sha256, key_of, write_text
from sparkport.runtime.language.tokenizer import ChatFormat
from sparkport.runtime.npu.memory import NpuMemory
from sparkport.runtime.schema import Record, check_version
from sparkport.runtime.text import read_json, read_text

RECORD = "sparkport_package.json"
CONFIG = "genai_config.json"
README = "README.md"
VERSION = 2

Format = Literal["genai", "bundle"]


class GateSummary(Record):
    """The result of a gate, in one sentence."""

    passed: bool
    summary: str
    not_checked: tuple[str, ...] = ()

    @property
    def failed(self) -> bool:
        """Whether the gate failed. A verdict that was out of date has neither passed nor failed."""
        return self.summary.startswith("Failed")


class Licence(Record):
    """The source's licence, under the model card's `name`. `found` is false if the source could not be reached."""

    name: str | None = None
    files: tuple[FileName, ...] = ()
    found: bool = True


class PackageRecord(Record):
    """The contents of sparkport_package.json.

    `files` lists all but this one, the README and the gate's result. `soc` is null in a package for the CPU.
    """

    format: Literal["sparkport-package"] = "sparkport-package"
    format_version: int = VERSION
    kind: Format
    sparkport_version: str
    source: Provenance
    spec: Spec
    settings: Settings
    calibration: Calibration | None = None
    chat: ChatFormat = ChatFormat()
    bundle_sha256: str
    bundle_format_version: int
    graphs_key: str
    bundle_verdict: GateSummary | None = None
    soc: str | None = None
    qnn_version: str | None = None
    shared_weights: bool = False
    """Whether a context binary holds several graphs. The emulator cannot load such a one."""
    npu_memory: NpuMemory | None = None
    context: int
    client_contexts: tuple[int, ...] = ()
    """The contexts that the clients have a config for. A package without clients has none."""
    opening_tokens: int = 0
    """How many tokens of a system prompt have their cache stored."""
    first_token: int | None = None
    second_tokens: SecondTokens | None = None
    embedding_bits: int
    embedding_kl: float | None = None
    """The KL from the bundle's logits on the CPU, if the table was rounded."""
    licence: Licence = Licence()
    files: dict[FileName, FileRecord] = {}

    @property
    def shipped_settings(self) -> Settings:
        """The bundle's settings, less the graphs that a genai package leaves out."""
        shorter = tuple(context for context in self.client_contexts if context < self.context)
        draft = self.settings.draft if self.client_contexts else None
        return self.settings.replace(context=self.context, shorter_contexts=shorter, draft=draft)

    def takes(self, tokens: Sequence[int]) -> bool:
        seconds = self.second_tokens
        return self.first_token in (None, tokens[0]) and (seconds is None or all(map(seconds.allows, tokens[1:2])))


def is_package(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def is_genai_package(folder: Path) -> bool:
    return is_package(folder) and read_record(folder).kind == "genai"


def read_record(folder: Path) -> PackageRecord:
    if isinstance(data := read_json(folder / RECORD), dict):
        check_version(folder, data.get("format_version"), VERSION)
    return PackageRecord.parse(data, str(folder / RECORD), "Copy the package again, or make it again.")


def changed_files(folder: Path, record: PackageRecord | Manifest) -> list[str]:
    """Return a sentence for each file that is missing or has changed."""
    return [
        f"{name} {'does not have its recorded hash' if (folder / name).is_file() else 'is missing'}."
        for name, file in record.files.items()
        if not (folder / name).is_file() or file_sha256(folder / name) != file.sha256
    ]


def without_paths(source: Provenance) -> Provenance:
    """Cut each path of the builder's machine down to its last name. A Hugging Face id stays."""
    names = {}
    for field in ("model", "config", "weights", "adapter"):
        for flavour in (PurePosixPath, PureWindowsPath):
            if (place := flavour(getattr(source, field) or "")).is_absolute():
                names[field] = place.name
    return source.replace(**names)


def graphs_key(bundle: Bundle) -> str:
    """Return a key that identifies the bundle and, unlike its hash, survives compiling for a further chip."""
    manifest = bundle.manifest
    records = manifest.files | manifest.left_out
    return key_of([records[name].sha256 for part in manifest.slices for name in part.files])


def remember_bundle(sha256: str, folder: Path) -> None:
    """Note a bundle's folder in the user's cache, so that the gate finds it though the package names no path."""
    write_text(cache_entry("bundles", sha256), str(folder))


def remembered_bundle(sha256: str) -> Path | None:
    entry = cache_entry("bundles", sha256)
    return Path(read_text(entry)) if entry.is_file() else None
