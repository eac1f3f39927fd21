from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.cells import cell_len
from typer import Argument, Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import fail_with, show

if TYPE_CHECKING:
    from sparkport.validate.compare.table import Row


@command("compare")
def compare(
    bundles: Annotated[
        list[Path] | None, Argument(metavar="[BUNDLE]...", help="The bundles to compare. The first is the baseline.")
    ] = None,
    vary: Annotated[
        list[str] | None, Option(metavar="FLAG=A,B", help="Build every combination of these values of build's flags.")
    ] = None,
    backend: Annotated[
        list[str] | None, Option(metavar="NAME", help="Where to run the bundles; by default cpu.")
    ] = None,
    text: Annotated[
        list[Path] | None, Option(metavar="PATH", help="The text to score on; by default built-in texts.")
    ] = None,
    calibration_text: Annotated[list[Path] | None, Option(metavar="PATH", help="The text to calibrate on.")] = None,
    windows: Annotated[int, Option(min=2, help="The windows of text to score. More resolve smaller differences.")] = 16,
    window_tokens: Annotated[
        int | None, Option(min=3, help="The tokens of each window; by default 256, or the shortest context.")
    ] = None,
    graph: Annotated[str | None, Option(metavar="NAME", help="Score decode or draft graphs, not prefill.")] = None,
    position: Annotated[int, Option(min=0, help="Start each window after this many tokens.")] = 0,
    out: Annotated[
        Path, Option(help="The folder for the bundles and the page, or one .html file.")
    ] = Path("out/compare"),
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="Build and score on this Dask scheduler.")] = None,
    soc: o.Soc = None, context: o.AnyContext = None, cache_layout: o.AnyLayout = None, gelu: o.AnyGelu = None,
    chunk: o.Chunk = None, draft: o.Draft = None, simplify: o.Simplify = False, recipe: o.AnyRecipe = None,
    kv_bits: o.KvBits = None, quick: o.Quick = False, without: o.Without = None, with_: o.With = None,
    calibration_tokens: o.Tokens = None, max_kl: o.MaxKl = None, model: o.Model = None, config: o.Config = None,
    weights: o.Weights = None, revision: o.Revision = None, adapter: o.Adapter = None,
    trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Put bundles side by side on the same text: KL, size, cycles and speed. --vary builds them first."""
    result = api.compare(
        bundles, vary=vary, backend=backend, text=text, calibration_text=calibration_text, windows=windows,
        window_tokens=window_tokens, graph=graph, position=position, out=out, cluster=cluster, soc=soc, context=context,
        cache_layout=cache_layout, gelu=gelu, chunk=chunk, draft=draft, simplify=simplify or None, recipe=recipe,
        kv_bits=kv_bits, quick=quick or None, without=without, with_=with_, calibration_tokens=calibration_tokens,
        max_kl=max_kl, **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip

    from sparkport.validate.compare import cells

    rows = result.rows
    lines = [cells.subject(rows), *_table(rows, cells.columns(rows)), *cells.legend(rows), *result.notes]
    lines += [f"Row {row.number} failed: {row.error}" for row in rows if row.error]
    show(result, [*lines, *cells.conclusions(rows), f"Wrote {result.page}"], json)
    fail_with(result.failure)


def _table(rows: Sequence["Row"], columns: dict[str, list[str]]) -> list[str]:
    labels = ["", *(f"{row.number} {row.label}" for row in rows)]
    width = max(map(cell_len, labels))
    lines = [label + " " * (width - cell_len(label)) for label in labels]
    for heading, column in columns.items():
        width = max(map(len, [heading, *column]))
        lines = [f"{line}  {cell:>{width}}" for line, cell in zip(lines, [heading, *column], strict=True)]
    return [line.rstrip() for line in lines]
