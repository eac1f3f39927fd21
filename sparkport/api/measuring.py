"""Build one bundle of a comparison, estimate its cost, and score it on each back end. A worker runs this."""

import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparkport import api
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import key_of
from sparkport.runtime.npu.estimate import read_estimate
from sparkport.runtime.progress import note
from sparkport.runtime.schema import Record
from sparkport.validate.compare.kept import Kept, structure_key, weights_key
from sparkport.validate.compare.table import Row
from sparkport.validate.scores import Evaluation

_SPEEDS = {"decode_tokens_per_second", "prefill_tokens_per_second"}


@dataclass(frozen=True)
class Call:
    """The keywords of an API function, and a stamp of the files that they name."""

    keywords: dict[str, Any]
    stamp: str

    @property
    def key(self) -> str:
        return key_of(sorted(self.keywords.items()), self.stamp)


@dataclass(frozen=True)
class Task:
    label: str
    bundle: Path
    backends: tuple[str, ...]
    evaluate: Call
    kept: Kept
    build: Call | None = None
    varied: dict[str, str] = field(default_factory=dict)


class Built(Record):
    call_key: str
    weights_key: str


class Cycles(Record):
    decode_cycles: int | None = None
    draft_cycles: int | None = None
    prefill_cycles: int | None = None


def measure(task: Task) -> list[Row]:
    """Return a row for each back end. Any failure becomes that row's error, so that the others go on."""
    try:
        bundle = _built(task, task.build) if task.build else _intact(task.bundle)
        source, settings = bundle.manifest.source, bundle.settings
        facts = {"model": source.name, "source_sha256": source.sha256, "random_weights": source.random}
        facts |= {"recipe": settings.recipe, "context": settings.context, **_cycles(task, bundle).model_dump()}
        facts["bytes"] = sum(file.bytes for file in bundle.manifest.files.values())
    except Exception as error:
        return failed(task, _explain(task, error))
    return [_scored(task, bundle, row.replace(**facts)) for row in _rows(task)]


def failed(task: Task, error: str) -> list[Row]:
    return [row.replace(error=error) for row in _rows(task)]


def _rows(task: Task) -> list[Row]:
    return [Row(label=task.label, bundle=task.bundle, varied=task.varied, backend=name) for name in task.backends]


def _intact(folder: Path) -> Bundle:
    """Check every file's hash, since the results that are kept from an earlier run would hide any damage."""
    bundle = Bundle(folder)
    for name in bundle.manifest.files:
        bundle.path(name)
    return bundle


def _built(task: Task, build: Call) -> Bundle:
    with suppress(SparkportError):  # one that is missing or damaged is built again
        bundle = _intact(task.bundle)
        if task.kept.get(Built, task.bundle.name) == Built(call_key=build.key, weights_key=weights_key(bundle)):
            note(f"Keeping {task.label} from an earlier run")
            return bundle
    note(f"Building {task.label}")
    api.build(out=task.bundle, **build.keywords)
    bundle = Bundle(task.bundle)
    task.kept.put(Built(call_key=build.key, weights_key=weights_key(bundle)), task.bundle.name)
    return bundle


def _cycles(task: Task, bundle: Bundle) -> Cycles:
    try:
        if kept := task.kept.get(Cycles, key := structure_key(bundle)):
            return kept
        estimate = read_estimate(bundle) or api.estimate(bundle.folder)
    except SparkportError as error:
        note(f"Warning: some rows have no cycles. {error}")
        return Cycles()
    cycles = Cycles(
        decode_cycles=estimate.decode_cycles_per_token,
        draft_cycles=estimate.draft.cycles if estimate.draft else None,
        prefill_cycles=estimate.prefill_cycles_per_token,
    )
    return task.kept.put(cycles, key)


def _scored(task: Task, bundle: Bundle, row: Row) -> Row:
    """Fill in a row's scores. A device's are never cached, since its address may later lead to another device."""
    keywords, key = task.evaluate.keywords, (bundle.sha256, row.backend, task.evaluate.key)
    try:
        if (result := task.kept.get(Evaluation, key)) is None:
            note(f"Scoring {task.label} on {row.backend}")
            result = api.evaluate(bundle.folder, backend=row.backend, **keywords)
            if result.where != "hardware":
                task.kept.put(result, key)
        if result.windows < 2:
            raise SparkportError(
                "The text fills one window, and an error bar needs two. Pass more text, or lower --window-tokens."
            )
        row = row.replace(**result.model_dump(include=Row.model_fields.keys() - {"backend"}), error=result.failure)
        if result.where == "hardware":
            timed = api.bench(bundle.folder, backend=row.backend, soc=keywords.get("soc"))
            row = row.replace(**timed.model_dump(include=_SPEEDS))
    except Exception as error:
        return row.replace(error=_explain(task, error))
    return row


def _explain(task: Task, error: Exception) -> str:
    expected = isinstance(error, SparkportError)
    note(f"{task.label} failed: {error if expected else traceback.format_exc()}")
    return str(error) if expected else f"{type(error).__name__}: {error}"
