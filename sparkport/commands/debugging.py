from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show

if TYPE_CHECKING:
    from sparkport.validate.bisect.findings import Bisection, Errors, StageRow

Prompt = Annotated[str | None, Option(help="The text to trace, with no chat template. By default held-out text.")]


@command("bisect")
def bisect(
    bundle: o.BundleFolder,
    backend: Annotated[str, Option(help="The back end to check: float, cpu, qnn or a device.")] = "cpu",
    against: Annotated[
        str | None, Option(help="What to compare with; by default reference for cpu, else cpu.")
    ] = None,
    prompt: Prompt = None,
    tokens: Annotated[
        int | None, Option(min=1, help="The tokens to trace; by default 48, or enough to move a sliding window.")
    ] = None,
    narrow: Annotated[
        bool | None,
        Option("--narrow/--all", help="Look only inside slices that disagree; the default for many slices on QNN."),
    ] = None,
    bf16: Annotated[bool, Option("--bf16", help="Also show the error that a bf16 run has anyway.")] = False,
    verbose: Annotated[bool, Option("--verbose", help="Print the stages of every layer.")] = False,
    save: Annotated[Path | None, Option(help="A new folder for the smallest failing graph.")] = None,
    out: Annotated[Path | None, Option(help="Also write the JSON result here.")] = None,
    soc: o.Soc = None, model: o.Model = None, config: o.Config = None, weights: o.Weights = None,
    revision: o.Revision = None, adapter: o.Adapter = None, trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Find the first stage at which a back end, or the bundle itself, goes wrong."""
    result = api.bisect(
        bundle, backend=backend, against=against, prompt=prompt, tokens=tokens, narrow=narrow, bf16=bf16, save=save,
        out=out, soc=soc, **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    show(result, _lines(result, verbose), json)
    if result.fault:
        raise Exit(1)


def _lines(result: "Bisection", verbose: bool) -> Iterator[str]:
    yield (
        f"{result.label()} against {result.against.backend}, {result.tokens} tokens. Figures are SNRs, so higher is "
        "better.\nOwn is the error that a part adds to a correct input; accumulated includes all parts before it."
    )
    yield f"\n{'slice':24} own dB  accumulated dB"
    yield from (_errors(row.name, row) for row in result.slices)
    if result.layers:
        yield f"\n{'layer':24} own dB  accumulated dB  weakest stage (own dB)"
    for layer in result.layers:
        weakest = min(layer.stages, key=lambda row: row.margin, default=None)
        yield _errors(layer.name, layer) + (f"  {weakest.stage} {_decibels(weakest.own_db)}" if weakest else "")
    tables = [[result.entry], *(layer.stages for layer in result.layers)]
    shown = [row for rows in tables if verbose or result.first_bad_stage in [r.stage for r in rows] for row in rows]
    if not shown and result.layers:
        shown = min(tables[1:], key=lambda rows: min((row.margin for row in rows), default=float("inf")))
    if shown:
        bf16 = "  bf16 dB" * any(row.bf16_db is not None for row in shown)
        yield f"\n{'stage':24} own dB  accumulated dB  limit dB  clipped  range used{bf16}"
        yield from map(_stage, shown)
    yield ""
    if result.unconfirmed:
        yield (
            "These stages are wrong only when run alone or given extra outputs, so they do not count as faults: "
            f"{', '.join(result.unconfirmed)}"
        )
    if result.fault is None:
        yield "No stage is at fault."
        return
    yield from (f"First bad stage: {result.fault.stage}", result.fault.what, result.fault.advice)
    if result.saved:
        yield f"Wrote the smallest failing graph and its inputs to {result.saved}"


def _stage(row: "StageRow") -> str:
    ranges = f"{row.clipped:9.2%}{row.range_used:12.1%}" if row.clipped is not None else f"{'-':>9}{'-':>12}"
    bf16 = "" if row.bf16_db is None else f"{row.bf16_db:9.1f}"
    ties = f"  near ties between experts: {row.near_ties}" if row.near_ties else ""
    return f"{_errors(row.stage, row)}{row.limit_db:10g}{ranges}{bf16}{ties}" + f"  <- wrong in {row.graph}" * row.bad


def _errors(name: str, row: "Errors") -> str:
    return f"{name:24}{_decibels(row.own_db):>7}{_decibels(row.accumulated_db):>16}"


def _decibels(value: float | None) -> str:
    from sparkport.validate.metrics import SNR_CEILING_DB

    return "NaN" if value is None else "equal" if value >= SNR_CEILING_DB else f"{value:.1f}"


HashFile = Annotated[Path, Argument(help="A file from `stages --hashes`.")]


@command("stages")
def stages(
    bundle: o.BundleFolder,
    stage: Annotated[list[str] | None, Option(help="A name such as layer3.q_rope, with * for any part.")] = None,
    plan: Annotated[bool, Option("--plan", help="List what would be computed, and stop.")] = False,
    hashes: Annotated[Path | None, Option(help="Write a hash for each stage and position to this file.")] = None,
    dump: Annotated[Path | None, Option(help="Write each stage's values to a file in this new folder.")] = None,
    format: Annotated[
        Literal["npy", "f32"], Option("--format", help="The format of --dump; f32 is raw little-endian float32.")
    ] = "npy",
    layers: Annotated[
        str | None, Option(help="The layers to run, as A:B; by default all. The head goes with the last layer.")
    ] = None,
    input: Annotated[Path | None, Option("--input", help="A file with the input of the first of --layers.")] = None,
    backend: Annotated[str, Option(help="Where to compute: reference, bf16, float, cpu, qnn or a device.")] = "cpu",
    prompt: Prompt = None,
    tokens: Annotated[int | None, Option(min=1, help="The tokens to trace; by default 48.")] = None,
    prefill: Annotated[bool, Option("--prefill/--decode", help="The graphs that the tokens go through.")] = True,
    soc: o.Soc = None, model: o.Model = None, config: o.Config = None, weights: o.Weights = None,
    revision: o.Revision = None, adapter: o.Adapter = None, trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Hash or dump the tensors inside a model, on any back end."""
    result = api.stages(
        bundle, stage=stage, plan=plan, hashes=hashes, dump=dump, format=format, layers=layers, input=input,
        backend=backend, prompt=prompt, tokens=tokens, prefill=prefill, soc=soc,
        **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    from sparkport.api.debugging import StagePlan

    if isinstance(result, StagePlan):
        return show(result, result.computed, json)
    lines = [
        f"{result.label()}: positions {result.first_position} to {len(result.tokens) - 1}, "
        f"{len(result.computed)} stages computed",
        *(f"  {name} {list(shape)}" for name, shape in result.shapes.items()),
        *(f"Wrote {path}" for path in (result.hashes, result.dump) if path),
    ]
    return show(result, lines, json)


@command("diff-hashes")
def diff_hashes(first: HashFile, second: HashFile, json: o.Json = False) -> None:
    """Find the first stage and position at which two runs of `stages --hashes` differ."""
    result = api.diff_hashes(first, second)
    if found := result.first_difference:
        lines = [
            f"First difference: {found.stage} at position {found.position} ({' against '.join(found.hashes)})",
            f"{result.differing} of {result.compared} hashes differ",
        ]
    else:
        lines = [f"All {result.compared} hashes are equal"]
    if result.unshared_stages:
        lines.append(f"{len(result.unshared_stages)} stages are in only one of the files")
    show(result, lines, json)
    if found:
        raise Exit(1)
