"""A bundle is made in a hidden folder, and takes its place only when it is whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import filelock

from sparkport.export.publishing import READY, check_destination, move_in, work_folder
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.bundle import Bundle, record_files, write_manifest
from sparkport.runtime.bundle.manifest import Embedding, FileRecord, Manifest, Settings, Slice
from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.files import PACKAGE, file_sha256, key_of, remove, write_text
from sparkport.runtime.progress import note
from sparkport.runtime.schema import Record

__all__ = ["Finisher", "Staging", "check_destination", "staging"]

Finisher = Callable[[Bundle], object] | None
"""The last work on a bundle before it appears."""


class _Finished(Record):
    slice: Slice
    files: dict[str, FileRecord]


@contextmanager
def staging(out: Path, *inputs: object) -> Iterator["Staging"]:
    """`inputs` are all that determines the bundle. An interrupted run with the same ones is carried on."""
    out = out.resolve()
    check_destination(out)
    root = work_folder(out)
    root.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(root / "lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise SparkportError(f"Another process is writing {out}. Wait for it, or choose another --out.") from None
    try:
        stage = Staging(out, root, key_of(inputs, _code()))
        yield stage
    except BackendError:
        raise  # the slices are sound, and worth keeping
    except SparkportError:
        lock.release()
        remove(root)
        raise
    finally:
        lock.release()
    remove(root)


class Staging:
    def __init__(self, out: Path, root: Path, key: str) -> None:
        self._out, self._ready, self._records = out, root / READY, root / key
        self.folder, self.scratch = self._records / "bundle", self._records / "scratch"
        self._files: dict[str, FileRecord] = {}
        self._resuming = True
        self._settle(root / "previous")
        for stale in [path for path in root.iterdir() if path.is_dir() and path != self._records]:
            remove(stale)
        for folder in (self.folder, self.scratch):
            folder.mkdir(parents=True, exist_ok=True)

    def finished(self, name: str) -> Slice | None:
        """The slice that an earlier run finished, if its files and those of all before it are intact."""
        path = self._records / f"{name}.json"
        if self._resuming and path.exists():
            record = _Finished.model_validate_json(path.read_bytes())
            if all((self.folder / file).exists() for file in record.files) and (
                record_files(self.folder, record.files) == record.files
            ):
                note(f"Keeping {name} from the interrupted run")
                self._files |= record.files
                return record.slice
        self._resuming = False
        return None

    def finish(self, part: Slice, weights: FileRecord) -> Slice:
        others = record_files(self.folder, (name for name in part.files if name != part.weights))
        record = _Finished(slice=part, files=others | {part.weights: weights})
        self._files |= record.files
        write_text(self._records / f"{part.name}.json", record.model_dump_json())
        return part

    def assemble(self, weights: Weights, settings: Settings, slices: Sequence[Slice], **fields: Any) -> None:
        """Add the embedding table, the tokenizer and the manifest to the finished slices."""
        added = []
        if settings.whole(weights.spec):
            added.append("embedding.bin")
            with (self.folder / "embedding.bin").open("wb") as file:
                for block in weights.embedding_blocks():
                    file.write(block.view("uint8").data)
            fields["embedding"] = Embedding.model_validate({"file": "embedding.bin", "dtype": block.dtype.name})
        if tokenizer := weights.tokenizer:
            added.append("tokenizer.json")
            write_text(self.folder / "tokenizer.json", tokenizer.tokenizer_json)
            fields |= {"tokenizer": "tokenizer.json", "chat": tokenizer.chat}
        manifest = Manifest(
            source=weights.source,
            spec=weights.spec,
            settings=settings,
            decode_graphs=tuple(part.graphs["decode"].file for part in slices),
            slices=tuple(slices),
            files=self._files | record_files(self.folder, added),
            **fields,
        )
        write_manifest(self.folder, manifest)

    def adopt(self, bundle: Bundle) -> Self:
        """Take over a bundle that was made in the scratch folder."""
        remove(self.folder)
        bundle.folder.rename(self.folder)
        return self

    def publish(self, finisher: Finisher = None) -> Bundle:
        if finisher:
            finisher(Bundle(self.folder))
        check_destination(self._out)
        move_in(self.folder.rename(self._ready), self._out)
        return Bundle(self._out)

    def _settle(self, previous: Path) -> None:
        """End a swap that was cut short. Release 0.1.0 moved the whole of the old folder to `previous`."""
        if previous.exists():
            previous.rename(self._out.with_name(f"{self._out.name}.previous") if self._out.exists() else self._out)
        if self._ready.exists():
            move_in(self._ready, self._out)


def _code() -> list[str]:
    """A slice that other code began is not carried on."""
    return [file_sha256(file) for name in ("export", "calibration") for file in sorted((PACKAGE / name).rglob("*.py"))]
