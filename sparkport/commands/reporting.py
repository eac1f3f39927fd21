from pathlib import Path
from typing import Annotated

from typer import Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show


@command("report")
def report(
    bundle: o.BundleOrPackage,
    out: Annotated[Path, Option(help="The HTML file.")] = Path("report.html"),
    bisection: Annotated[Path | None, Option(help="A file from `bisect --out`. Without it, bisect runs now.")] = None,
    prompt: Annotated[str | None, Option(help="Also show the answer to this, generated on the CPU.")] = None,
    backend: o.Backend = "cpu", soc: o.Soc = None, model: o.Model = None, config: o.Config = None,
    weights: o.Weights = None, revision: o.Revision = None, adapter: o.Adapter = None,
    trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Write an HTML page with the gate's verdict, each layer's error and sample text."""
    result = api.report(
        bundle, out=out, bisection=bisection, prompt=prompt, backend=backend, soc=soc,
        **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    show(result, [f"{result.verdict}. {result.reason}", result.advice, f"Wrote {result.report}"], json)
