"""The three kinds of folder that can be gated, each with what its checks share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar

from sparkport.export.genai.package import Package
from sparkport.export.genai.record import RECORD, PackageRecord
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.backends.worker.connection import Connection
from sparkport.runtime.bundle.bundle import MANIFEST, Bundle
from sparkport.runtime.bundle.manifest import Manifest
from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.files import VALIDATION, file_sha256
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.npu.loaders import Loader, read_loader
from sparkport.runtime.package.model import PackageModel
from sparkport.runtime.progress import note, track
from sparkport.runtime.text import read_text
from sparkport.validate.evaluate import reference_logits
from sparkport.validate.gate.cases import Case, built_in_cases
from sparkport.validate.gate.expected import Expected
from sparkport.validate.gate.genai.running import runnable, start_genai
from sparkport.validate.gate.genai.trials import Trial, follow, held_out_text
from sparkport.validate.gate.packed.packing import Packing
from sparkport.validate.gate.packed.runners import Runner, Runners
from sparkport.validate.gate.record import Check, Limits, Validation
from sparkport.validate.gate.replies import Reply, ask, replies_on
from sparkport.validate.held_out import HeldOut
from sparkport.validate.result import Result
from sparkport.validate.saved_reference import SavedReference


@dataclass
class Subject(ABC):
    folder: Path
    resources: ExitStack = field(default_factory=ExitStack, init=False)
    fatal: ClassVar[tuple[str, ...]]
    """The checks after whose failure the rest would mislead or could not run."""

    @abstractmethod
    def header(self) -> dict[str, Any]:
        """Return the fields of validation.json that say what was gated, and where."""

    def failure(self, error: SparkportError) -> Check:
        """Turn an error into a failed check, or raise it if the subject may not be at fault."""
        raise error


@dataclass
class ModelSubject(Subject):
    """A bundle or a package. `record` is the file that lists its other files."""

    record: Manifest | PackageRecord
    backend: Backend
    emulator: bool

    def header(self) -> dict[str, Any]:
        origin = Result.made_from(self.record.source, self.record.settings.recipe, self.backend.device)
        name = MANIFEST if isinstance(self.record, Manifest) else RECORD
        return origin | {"bundle_sha256": file_sha256(self.folder / name)}


@dataclass
class BundleSubject(ModelSubject):
    """A bundle to gate. `address` is the name by which a fresh process opens the back end."""

    bundle: Bundle
    address: str
    expected: Expected
    limits: Limits
    read_text: Callable[[], HeldOut]
    cases: Sequence[Case] | None = None
    windows: int | None = None
    whole_gate: bool = True
    """False where a bundle is gated only for its package, which needs no chat cases and has its own NPU checks."""
    fatal = ("files", "tokenizer", "tables", "binaries")

    @cached_property
    def text(self) -> HeldOut | None:
        return None if self.expected.saved else self.read_text()

    @cached_property
    def reference(self) -> SavedReference:
        """The fp32 model's logits on the held-out windows."""
        return self.expected.saved or reference_logits(self.bundle, self.expected.source, self.text or self.read_text())

    @cached_property
    def replies(self) -> list[Reply]:
        tokenizer, context = self.bundle.require_tokenizer(), self.bundle.settings.context
        return replies_on(self.bundle, self.backend, self.cases or built_in_cases(tokenizer, context))

    def header(self) -> dict[str, Any]:
        return super().header() | {"limits": self.limits}

    def failure(self, error: SparkportError) -> Check:
        if isinstance(error, BackendError) and self.backend.device.where != "cpu":
            raise error  # the device or the way to it may be at fault
        return Check(name="loads", passed=False, detail=str(error))


@dataclass
class PackageSubject(ModelSubject):
    """A package to gate against `saved` if that is given, or else `bundle`, whose graphs also stand in for binaries."""

    record: PackageRecord
    bundle: Bundle | None
    gate_bundle: Callable[[], Validation]
    saved: SavedReference | None = None
    cases: Sequence[Case] | None = None
    max_kl: float | None = None
    min_top1: float | None = None
    fatal = ("files", "config", "binaries")

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The bundle's tokenizer, or else the package's own file as the tokenizers library reads it."""
        if self.bundle:
            return self.bundle.tokenizer
        present = "tokenizer.json" in self.record.files
        return Tokenizer(read_text(self.folder / "tokenizer.json"), self.record.chat) if present else None

    @cached_property
    def loaders(self) -> dict[str, Loader]:
        """The files that load a graph from a context binary, by name."""
        found = {name: read_loader(self.folder / name) for name in self.record.files if name.endswith(".onnx")}
        return {name: loader for name, loader in found.items() if loader}

    @cached_property
    def genai(self) -> Connection:
        note("Running the package in genai")
        self.resources.callback((genai := start_genai(self._runnable, bool(self.backend.device.soc))).close)
        return genai

    @cached_property
    def client(self) -> PackageModel:
        """The package as the Python client runs it."""
        note("Running the package's client")
        return self.resources.enter_context(PackageModel(Package(self.folder), self._runnable, self.backend.device))

    @cached_property
    def _runnable(self) -> Path:
        return self.resources.enter_context(runnable(self.folder, self.record, self.backend.device, self.bundle))

    def trial(self) -> Trial:
        """Start a generator. That ends the one before it."""
        return Trial(self.genai, self.record.chat.stop)

    @cached_property
    def full(self) -> Trial:
        """A run of held-out text to the very end of the context."""
        first = self.bundle.first_token if self.bundle else self.record.first_token
        return follow(self.trial(), held_out_text(self.tokenizer, self.record.spec.vocab, first, self.record.context))

    def failure(self, error: SparkportError) -> Check:
        return Check(name="genai" if isinstance(error, BackendError) else "loads", passed=False, detail=str(error))


@dataclass
class CheckpointSubject(Subject):
    """An MLX or compressed-tensors checkpoint, beside the `source` that it was made from."""

    source: str
    packing: Packing
    runners: Runners
    tokenizer: Tokenizer
    cases: Sequence[Case]
    context: ClassVar[int] = 2048
    fatal = ("packed_modules", "source_tensors")

    @cached_property
    def decoded(self) -> tuple[Runner, list[str]]:
        return self.runners.packed()

    @cached_property
    def replies(self) -> list[Reply]:
        generate = partial(self.decoded[0].generate, stop=self.tokenizer.chat.stop)
        return [ask(case, self.tokenizer, self.context, generate, "cpu") for case in track(self.cases, "Cases")]

    def header(self) -> dict[str, Any]:
        """Describe the checkpoint.

        Its hash is that of what `sha256sum` prints for its visible files, sorted by name.
        """
        files = sorted(path.name for path in self.folder.iterdir() if path.is_file() and not path.name.startswith("."))
        lines = "".join(f"{file_sha256(self.folder / name)}  {name}\n" for name in files if name != VALIDATION)
        origin = {"model": self.packing.name, "recipe": str(self.packing.reader.quantised), "random_weights": False}
        return origin | {"backend": "reference", "where": "cpu", "bundle_sha256": sha256(lines.encode()).hexdigest()}
