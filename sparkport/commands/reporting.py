from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sparkport.commands import options as o
from sparkport.commands.app import call, command
from sparkport.commands.output import show


@command("report", "Check", "backend soc source")
def report(
    bundle: o.BundleFolder,
    out: Annotated[Path, Option(help="The HTML file.")] = Path("report.html"),
    bisection: Annotated[Path | None, Option(help="A file from `bisect --out`. Without it, bisect runs now.")] = None,
    prompt: Annotated[str | None, Option(help="Also show the answer to this, generated on the CPU.")] = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Write one HTML page: the gate's verdict, the error of every layer and stage, generated text and sizes."""
    result = call("report", locals())
    show(result, [f"{result.verdict}. {result.reason}", result.advice, f"Wrote {result.report}"], json)
