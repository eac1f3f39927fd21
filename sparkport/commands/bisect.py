from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from sparkport import options as o

if TYPE_CHECKING:
    from validate.bisect.findings import Bisection, Errors, StageRow

Prompt = Annotated[str | None, Option(help="The text to trace, with no chat template. By default held-out text.")]


def bisect(
    bundle: o.BundleFolder,
    backend: Annotated[str, Option(help="The rung to judge: float, cpu, qnn or a device.")] = "cpu",
    against: Annotated[
        str | None, Option(help="reference, float, cpu, qnn or a device. By default reference for cpu, else cpu.")
    ] = None,
    soc: o.Soc = None,
    prompt: Prompt = None,
    tokens: Annotated[int | None, Option(min=1, help="By default 48, or enough to move a sliding window.")] = None,
    narrow: Annotated[
        bool | None,
        Option("--narrow/--all", help="Open only what disagrees. The default for a model of many slices off the CPU."),
    ] = None,
    bf16: Annotated[bool, Option("--bf16", help="Also show the error that a bf16 run has anyway.")] = False,
    verbose: Annotated[bool, Option("--verbose", help="Print the stages of every layer.")] = False,
    save: Annotated[Path | None, Option(help="A new folder for the smallest failing graph.", callback=o.home)] = None,
    out: Annotated[Path | None, Option(help="Also write the JSON result here.", callback=o.home)] = None,
    model: o.Model = None,
    config: o.Config = None,
    weights: o.WeightsFolder = None,
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """Find the first stage at which a back end, or the bundle itself, goes wrong."""
    from runtime.bundle import Bundle
    from runtime.files import check_writable
    from sparkport.output import show
    from sparkport.rungs import check_new_folder, run_bisection, source_opener
    from validate.stored import write_result

    opened = Bundle(bundle)
    if out:
        check_writable(out)
    if save:
        check_new_folder(save)
    source = source_opener(opened, model, config, weights)
    result = run_bisection(opened, source, backend, against, soc, prompt, tokens, narrow, bf16, save, trust_remote_code)
    if out:
        write_result(out, result)
    show(result, _lines(result, verbose), json)
    if result.fault:
        raise Exit(1)


def _lines(result: "Bisection", verbose: bool) -> Iterator[str]:
    yield f"{result.label()} against {result.against.backend}, {result.tokens} tokens. Errors are SNRs in dB."
    yield f"\n{'slice':24}    own  accumulated"
    yield from (_errors(row.name, row) for row in result.slices)
    if result.layers:
        yield f"\n{'layer':24}    own  accumulated  weakest stage"
    for layer in result.layers:
        weakest = min(layer.stages, key=lambda row: row.margin, default=None)
        yield _errors(layer.name, layer) + (f"  {weakest.stage} {_decibels(weakest.own_db)}" if weakest else "")
    tables = [[result.entry], *(layer.stages for layer in result.layers)]
    shown = [row for rows in tables if verbose or result.first_bad_stage in [r.stage for r in rows] for row in rows]
    if not shown and result.layers:
        shown = min(tables[1:], key=lambda rows: min((row.margin for row in rows), default=float("inf")))
    if shown:
        bf16 = "   bf16" * any(row.bf16_db is not None for row in shown)
        yield f"\n{'stage':24}    own  accumulated  limit  clipped  range used{bf16}"
        yield from map(_stage, shown)
    yield ""
    if result.unconfirmed:
        yield f"Wrong only when cut out or tapped, so not held against it: {', '.join(result.unconfirmed)}"
    if result.fault is None:
        yield "No stage is at fault."
        return
    yield from (f"First bad stage: {result.fault.stage}", result.fault.what, result.fault.advice)
    if result.saved:
        yield f"Wrote the smallest failing graph and its inputs to {result.saved}"


def _stage(row: "StageRow") -> str:
    ranges = f"{row.clipped:9.2%}{row.range_used:12.1%}" if row.clipped is not None else f"{'-':>9}{'-':>12}"
    bf16 = "" if row.bf16_db is None else f"{row.bf16_db:7.1f}"
    return f"{_errors(row.stage, row)}{row.limit_db:7g}{ranges}{bf16}" + f"  <- {row.graph}" * row.bad


def _errors(name: str, row: "Errors") -> str:
    return f"{name:24}{_decibels(row.own_db):>7}{_decibels(row.accumulated_db):>13}"


def _decibels(value: float | None) -> str:
    from validate.metrics import SNR_CEILING_DB

    return "NaN" if value is None else "equal" if value >= SNR_CEILING_DB else f"{value:.1f}"
