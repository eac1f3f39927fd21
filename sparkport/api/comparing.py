"""Put bundles side by side, building them first if need be."""

import inspect
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Annotated, Any, cast, get_type_hints

from pydantic import Field, TypeAdapter

from sparkport.api.arguments import Count, File, Files, Names, SourceFlags, names, path, paths, public
from sparkport.api.making import build
from sparkport.api.measuring import Call, Task, failed, measure
from sparkport.api.outputs import guard_outputs
from sparkport.calibration.data.text_files import pieces_of
from sparkport.runtime.backends import open_backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import write_text
from sparkport.runtime.progress import track
from sparkport.validate.compare.cluster import run_on_cluster
from sparkport.validate.compare.grid import Cell, Types, checked, expand, flag_of
from sparkport.validate.compare.kept import Kept, stamp
from sparkport.validate.compare.page import render
from sparkport.validate.compare.table import Comparison, compared
from sparkport.validate.held_out import WINDOW_TOKENS

_SCORING_TOO = {"soc", *SourceFlags.__annotations__}
_FOLDERS = {"text", *SourceFlags.__annotations__} - {"revision"}


@public
def compare(
    bundles: Files = None,
    *,
    vary: Names = None,
    backend: Names = None,
    text: Files = None,
    windows: Annotated[int, Field(ge=2)] = 16,
    window_tokens: Count | None = None,
    graph: str | None = None,
    position: Annotated[int, Field(ge=0)] = 0,
    out: File = Path("out", "compare"),
    cluster: str | None = None,
    **flags: Any,
) -> Comparison:
    """Score bundles on the same tokens, cost them, and write a page. `failure` names the rows that failed.

    Each of `vary` is "FLAG=A,B", and `flags` are the other keywords of `build`, with its `text` as `calibration_text`.
    """
    fixed = _fixed(flags, building=bool(vary))
    cells, existing = expand(names(vary), _build_types(), fixed), [Bundle(folder) for folder in paths(bundles)]
    backends, out = tuple(dict.fromkeys(names(backend) or ["cpu"])), path(out).absolute()
    page_alone = out.suffix.lower() in (".html", ".htm")
    if page_alone and (cells or cluster):
        raise SparkportError(f"--vary and --cluster keep their results in a folder, not in {out.name}. Change --out.")
    page = out if page_alone else out / "compare.html"
    guard_outputs(page, inputs=[bundles, text, cast(SourceFlags, fixed)])
    _check_inputs(existing, cells, paths(text), () if cluster else backends)
    builds = [fixed | cell.keywords for cell in cells]
    size = _window_tokens(existing, builds, window_tokens, position)
    scoring = {"text": text, "windows": windows, "window_tokens": size, "graph": graph, "position": position}

    with ExitStack() as stack:
        kept = Kept(Path(stack.enter_context(tempfile.TemporaryDirectory())) if page_alone else out / ".kept")

        def task(label: str, bundle: Path, keywords: dict[str, Any], **fields: Any) -> Task:
            evaluate = _call(scoring | {name: keywords[name] for name in keywords.keys() & _SCORING_TOO}, out)
            return Task(label, bundle, backends, evaluate, kept, **fields)

        tasks = [task(label, bundle.folder, fixed) for label, bundle in zip(_labels(existing), existing, strict=True)]
        for cell, keywords in zip(cells, builds, strict=True):
            call = _call({name.replace("calibration_text", "text"): v for name, v in keywords.items()}, out)
            tasks.append(task(cell.label, out / cell.name, keywords, build=call, varied=cell.varied))
        if cluster:
            results = run_on_cluster(cluster, out, measure, tasks, failed)
        else:
            results = [measure(task) for task in track(tasks, "Bundles")]

    comparison = compared([row for rows in results for row in rows], page)
    if not any(row.scored for row in comparison.rows):
        raise SparkportError(f"No row could be scored. {comparison.rows[0].error}")
    write_text(page, render(comparison))
    return comparison


@cache
def _build_types() -> Types:
    """Return the type of each keyword of `build`, read from its signature so that any of them can vary."""
    hints = get_type_hints(build, include_extras=True) | get_type_hints(SourceFlags)
    hints["calibration_text"] = hints["text"]
    left_out = ("return", "source", "text", "out", "layers", "lm_head")  # only a whole model can be scored
    return {name: TypeAdapter(hint) for name, hint in hints.items() if name not in left_out}


def _fixed(flags: Mapping[str, Any], building: bool) -> dict[str, Any]:
    types, fixed = _build_types(), {name: value for name, value in flags.items() if value not in (None, [])}
    for name in fixed:
        if name not in types:
            raise SparkportError(f"compare takes no argument {name}. Leave it out.")
        if not building and name not in _SCORING_TOO:
            raise SparkportError(
                f"--{flag_of(name)} applies only to the bundles that --vary builds. Add --vary, or leave it out."
            )
    return {name: checked(name, value, types[name]) for name, value in fixed.items()}


def _check_inputs(
    existing: Sequence[Bundle], cells: Sequence[Cell], text: Sequence[Path], backends: Sequence[str]
) -> None:
    """Refuse bad input before any build starts. A device that cannot be reached fails only its own rows."""
    if not existing and not cells:
        raise SparkportError("There is nothing to compare. Name bundles, or build some: --vary recipe=w8a16,w4a16.")
    for bundle in existing:
        bundle.require_whole()
    for file in text:
        if not file.is_dir() and next(pieces_of(file, 0), None) is None:
            raise SparkportError(f"There is no text in {file}. Pass a file that has some.")
    for name in backends:
        if "://" not in name:
            open_backend(name).close()


def _window_tokens(existing: Sequence[Bundle], builds: Sequence[Mapping[str, Any]], asked: int | None, at: int) -> int:
    """Return one window length for all rows, so that they see the same tokens."""
    default = inspect.signature(build).parameters["context"].default
    context = min([bundle.settings.context for bundle in existing] + [row.get("context", default) for row in builds])
    size = asked or max(3, min(WINDOW_TOKENS, context - at))
    if at + size > context:
        raise SparkportError(
            f"A window of {size} tokens at position {at} does not fit the shortest context, {context}. "
            "Lower --window-tokens or --position."
        )
    return size


def _labels(existing: Sequence[Bundle]) -> list[str]:
    """Label each bundle with its folder's name, or with its path if two names are equal."""
    folders = {bundle.folder for bundle in existing}
    distinct = len({folder.name for folder in folders}) == len(folders)
    return [bundle.folder.name if distinct else str(bundle.folder) for bundle in existing]


def _call(keywords: Mapping[str, Any], out: Path) -> Call:
    """Describe a call, with its paths made absolute because a worker starts in another folder."""
    named: list[Path] = []

    def located(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [located(name, item) for item in value]
        if not (isinstance(value, File) and (name in _FOLDERS or name == "recipe")):
            return value
        if not (path(value).exists() if name in _FOLDERS else path(value).is_file()):
            return value  # a recipe's name or a Hugging Face id
        named.append(path(value).absolute())
        return named[-1]

    return Call({name: located(name, value) for name, value in sorted(keywords.items())}, stamp(named, out))
