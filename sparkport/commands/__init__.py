"""The commands, one file each. They import what they need when they run, so that `--help` is instant."""

from typing import Annotated

import typer

from sparkport import __version__
from sparkport.commands import (
    activations,
    bench,
    bisect,
    build,
    calibrate,
    capture,
    compile,
    doctor,
    estimate,
    evaluate,
    examples,
    export,
    gate,
    generate,
    report,
    stages,
    verify,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"sparkport {__version__}")
        raise typer.Exit


@app.callback()
def sparkport(version: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True)] = False) -> None:
    """Take a small language model to Qualcomm's Hexagon NPU, and prove that it is still the same model."""


app.command("build", rich_help_panel="Make")(build.build)
app.command("export", rich_help_panel="Make")(export.export)
app.command("capture", rich_help_panel="Make")(capture.capture)
app.command("calibrate", rich_help_panel="Make")(calibrate.calibrate)
app.command("compile", rich_help_panel="Make")(compile.compile_binaries)
app.command("generate", rich_help_panel="Run")(generate.generate)
app.command("examples", rich_help_panel="Run")(examples.examples)
app.command("activations", rich_help_panel="Run")(activations.activations)
app.command("estimate", rich_help_panel="Check")(estimate.estimate)
app.command("bench", rich_help_panel="Check")(bench.bench)
app.command("doctor", rich_help_panel="Check")(doctor.doctor)
app.command("verify", rich_help_panel="Check")(verify.verify)
app.command("eval", rich_help_panel="Check")(evaluate.evaluate)
app.command("bisect", rich_help_panel="Check")(bisect.bisect)
app.command("stages", rich_help_panel="Check")(stages.stages)
app.command("diff-hashes", rich_help_panel="Check")(stages.diff_hashes)
app.command("gate", rich_help_panel="Check")(gate.gate)
app.command("report", rich_help_panel="Check")(report.report)
