"""A bundle is made in a hidden folder, and takes its place only when it is whole."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from sparkport.export.weights import Weights
from sparkport.runtime.bundle.bundle import MANIFEST, Bundle, record_files, write_manifest
from sparkport.runtime.bundle.manifest import Embedding, FileRecord, Manifest, Settings, Slice
from sparkport.runtime.files import PACKAGE, file_sha256, key_of, remove, write_text
from sparkport.runtime.progress import note
from sparkport.runtime.publishing import Replaceable, move_in, work_folder
from sparkport.runtime.schema import Record

BUNDLE = Replaceable("bundle", MANIFEST)

Finisher = Callable[[Bundle], object] | None
"""The last work on a bundle before it appears."""


class _Finished(Record):
    slice: Slice
    files: dict[str, FileRecord]


@contextmanager
def staging(out: Path, *inputs: object) -> Iterator["Staging"]:
    """Yield a hidden place to build `out`. An interrupted run with the same `inputs` is resumed."""
    with work_folder(out, BUNDLE, resumable=True) as root:
        yield Staging(out.resolve(), root, key_of(inputs, _code()))


class Staging:
    def __init__(self, out: Path, root: Path, key: str) -> None:
        self._out, self._records = out, root / key
        self.folder, self.scratch = self._records / "bundle", self._records / "scratch"
        self._files: dict[str, FileRecord] = {}
        self._resuming = True
        if (previous := root / "previous").exists():  # release 0.1.0 moved the whole old folder there during a swap
            previous.rename(out.with_name(f"{out.name}.previous") if out.exists() else out)
        for stale in [path for path in root.iterdir() if path.is_dir() and path != self._records]:
            shutil.rmtree(stale, ignore_errors=True)
        for folder in (self.folder, self.scratch):
            folder.mkdir(parents=True, exist_ok=True)

    def finished(self, name: str) -> Slice | None:
        """Return the slice that an earlier run finished, if its files and those of all before it are intact."""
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
        move_in(self.folder, self._out, BUNDLE, self._records.parent)
        return Bundle(self._out)


def _code() -> list[str]:
    """Hash the code that makes slices, so that a run which other code began is not resumed."""
    return [file_sha256(file) for name in ("export", "calibration") for file in sorted((PACKAGE / name).rglob("*.py"))]
