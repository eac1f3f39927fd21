from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sparkport.commands import options as o
from sparkport.commands.app import call, command
from sparkport.commands.output import show_made
from sparkport.runtime.errors import SparkportError


@command(
    "build",
    "Make",
    "layers lm_head context cache_layout gelu chunk draft simplify recipe kv_bits text "
    "quick without with_ calibration_tokens max_kl out source",
)
def build(
    soc: Annotated[str | None, Option(metavar="CHIP", help=f"Also compile for a chip: {o.CHIP_NAMES}.")] = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """From a checkpoint to a bundle that generates text: export, calibrate and compile."""
    show_made(call("build", locals()), json)


@command("export", "Make", "layers lm_head context cache_layout gelu simplify source")
def export(
    out: Annotated[Path | None, Option(help="A bundle's folder, or one .onnx file.")] = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Export layers as float ONNX decode graphs."""
    show_made(call("export", locals()), json)


@command("calibrate", "Make", "text recipe kv_bits quick without with_ calibration_tokens max_kl soc out source")
def calibrate(
    bundle: o.BundleFolder,
    more_acts: Annotated[list[Path] | None, Argument(hidden=True, metavar="")] = None,
    acts: Annotated[list[Path] | None, Option(help="One or more npz files that `capture` wrote.")] = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Turn a float bundle into a QDQ bundle, on captured activations or on text."""
    if more_acts and not acts:
        raise SparkportError(f"Unexpected argument {more_acts[0]}. Put --acts or --text before it.")
    acts = [*(acts or ()), *(more_acts or ())]
    show_made(call("calibrate", locals(), "more_acts"), json)


@command("compile", "Make")
def compile_binaries(
    bundle: o.BundleFolder,
    soc: Annotated[str, Option(metavar="CHIP", help=f"The chip: {o.CHIP_NAMES}.")],
    json: o.Json = False,
) -> None:
    """Add context binaries for a chip to a bundle."""
    show_made(call("compile", locals()), json)
