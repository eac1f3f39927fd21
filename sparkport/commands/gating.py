from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show

if TYPE_CHECKING:
    from sparkport.validate.gate.record import Validation

_BINARIES = {
    "run": "The shipped context binaries were run.",
    "inspected": "The shipped context binaries were only inspected.",
    "neither": "The shipped context binaries were neither run nor inspected.",
    "none": "No context binaries ship.",
}


@command("gate")
def gate(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A bundle, a package, or a packed checkpoint.")],
    source: Annotated[
        str | None, Option(help="The bundle of a package, or the original of a packed checkpoint.")
    ] = None,
    cases: Annotated[Path | None, Option(help="A JSON file of chat cases, in place of the built-in ones.")] = None,
    max_kl: Annotated[float | None, Option(help="Fail above this mean KL; by default the recipe's limit.")] = None,
    min_top1: Annotated[float | None, Option(help="Fail below this top-1 agreement, such as 0.95.")] = None,
    emulator: Annotated[bool, Option(help="Compare the NPU emulator with the CPU, where QNN is installed.")] = True,
    windows: o.Windows = None, window_tokens: o.WindowTokens = None, text: o.Text = None, backend: o.Backend = "cpu",
    soc: o.Soc = None, reference: o.Reference = None, save_reference: o.SaveReference = None, model: o.Model = None,
    config: o.Config = None, weights: o.Weights = None, revision: o.Revision = None, adapter: o.Adapter = None,
    trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Check a bundle or a package before you ship it, and write validation.json."""
    result = api.gate(
        bundle, source=source, cases=cases, max_kl=max_kl, min_top1=min_top1, emulator=emulator, windows=windows,
        window_tokens=window_tokens, text=text, backend=backend, soc=soc, reference=reference,
        save_reference=save_reference, **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    show(result, [*_lines(result), f"Wrote {bundle / 'validation.json'}"], json)
    if not result.complete:
        raise Exit(1)


def _lines(result: "Validation") -> Iterator[str]:
    yield result.label()
    for check in result.checks:
        yield f"  {'ok' if check.passed else 'FAILED':6}  {check.name:17}  {check.detail}"
    for row in result.cases:
        answer = " ".join(row.final_answer.split())
        yield f"          {row.name}: {row.status.replace('_', ' ')}, {row.output_tokens} tokens, {answer[-60:]!r}"
    if result.binaries:
        yield _BINARIES[result.binaries]
    yield from (f"Not checked: {line}" for line in result.not_checked)
    yield "Passed." if result.complete else "Not passed."
