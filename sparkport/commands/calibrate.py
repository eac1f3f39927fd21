from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparkport import options as o


def calibrate(
    bundle: o.BundleFolder,
    more_acts: Annotated[list[Path] | None, Argument(hidden=True, metavar="")] = None,
    acts: Annotated[list[Path] | None, Option(help="One or more npz files that `capture` wrote.")] = None,
    text: o.Text = None,
    recipe: o.Recipe = "w8a16",
    kv_bits: o.KvBits = None,
    quick: o.Quick = False,
    without: o.Without = None,
    with_: o.With = None,
    calibration_tokens: o.CalibrationTokens = None,
    max_kl: o.MaxKl = None,
    soc: o.Soc = None,
    out: o.OutFolder = None,
    model: o.Model = None,
    config: o.Config = None,
    weights: o.WeightsFolder = None,
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """Turn a float bundle into a QDQ bundle, on captured activations or on text."""
    from export.staging import check_destination
    from export.weights import BundleWeights
    from runtime.bundle import Bundle
    from runtime.chips import find_chip
    from runtime.errors import SparkportError
    from sparkport.choices import choose_recipe, default_out, with_recipe
    from sparkport.output import show_bundle
    from sparkport.pipeline import Job
    from validate.source import find_source

    if more_acts and not acts:
        raise SparkportError(f"Unexpected argument {more_acts[0]}. Put --acts or --text before it.")
    if acts and text:
        raise SparkportError("Both --acts and --text give samples. Pass one or the other.")
    chip = find_chip(soc) if soc else None
    chosen = choose_recipe(recipe, chip, kv_bits, quick, without, with_, calibration_tokens)
    floats = Bundle(bundle)
    settings = with_recipe(floats.settings, chosen)
    out = out or default_out(floats.manifest.source.name, floats.spec, settings)
    if out.resolve() == floats.folder:
        raise SparkportError(f"--out is the float bundle itself, {out}, which would be lost. Choose another folder.")
    check_destination(out)
    source = cache(lambda: find_source(floats, model, config, weights))
    if model or config or weights:
        source()
    job = Job(BundleWeights(floats), source, settings, chosen, out, chip)
    made, more = job.run(text or (), [*(acts or ()), *(more_acts or ())], max_kl, trust_remote_code)
    show_bundle(made, json, **more)
