from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show_made
from sparkport.runtime.errors import SparkportError


@command("build", "Make")
def build(
    soc: Annotated[str | None, Option(metavar="CHIP", help=f"Also compile for a chip: {o.CHIP_NAMES}.")] = None,
    layers: o.Layers = "all", lm_head: o.LmHead = None, context: o.Context = 1024, cache_layout: o.Layout = "auto",
    gelu: o.Gelu = "exact", chunk: o.Chunk = None, draft: o.Draft = None, simplify: o.Simplify = False,
    recipe: o.Recipe = "w8a16", kv_bits: o.KvBits = None, text: o.Text = None, quick: o.Quick = False,
    without: o.Without = None, with_: o.With = None, calibration_tokens: o.Tokens = None, max_kl: o.MaxKl = None,
    out: o.Out = None, model: o.Model = None, config: o.Config = None, weights: o.Weights = None,
    revision: o.Revision = None, adapter: o.Adapter = None, trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """From a checkpoint to a bundle that generates text: export, calibrate and compile."""
    made = api.build(
        soc=soc, layers=layers, lm_head=lm_head, context=context, cache_layout=cache_layout, gelu=gelu, chunk=chunk,
        draft=draft, simplify=simplify, recipe=recipe, kv_bits=kv_bits, text=text, quick=quick, without=without,
        with_=with_, calibration_tokens=calibration_tokens, max_kl=max_kl, out=out,
        **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    show_made(made, json)


@command("export", "Make")
def export(
    out: Annotated[Path | None, Option(help="A bundle's folder, or one .onnx file.")] = None,
    layers: o.Layers = "all", lm_head: o.LmHead = None, context: o.Context = 1024, cache_layout: o.Layout = "auto",
    gelu: o.Gelu = "exact", simplify: o.Simplify = False, model: o.Model = None, config: o.Config = None,
    weights: o.Weights = None, revision: o.Revision = None, adapter: o.Adapter = None,
    trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Export layers as float ONNX decode graphs."""
    made = api.export(
        out=out, layers=layers, lm_head=lm_head, context=context, cache_layout=cache_layout, gelu=gelu,
        simplify=simplify, **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    show_made(made, json)


@command("calibrate", "Make")
def calibrate(
    bundle: o.BundleFolder,
    more_acts: Annotated[list[Path] | None, Argument(hidden=True, metavar="")] = None,
    acts: Annotated[list[Path] | None, Option(help="One or more npz files that `capture` wrote.")] = None,
    text: o.Text = None, recipe: o.Recipe = "w8a16", kv_bits: o.KvBits = None, quick: o.Quick = False,
    without: o.Without = None, with_: o.With = None, calibration_tokens: o.Tokens = None, max_kl: o.MaxKl = None,
    soc: o.Soc = None, out: o.Out = None, model: o.Model = None, config: o.Config = None, weights: o.Weights = None,
    revision: o.Revision = None, adapter: o.Adapter = None, trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Turn a float bundle into a QDQ bundle, on captured activations or on text."""
    if more_acts and not acts:
        raise SparkportError(f"Unexpected argument {more_acts[0]}. Put --acts or --text before it.")
    acts = [*(acts or ()), *(more_acts or ())]
    made = api.calibrate(
        bundle, acts=acts, text=text, recipe=recipe, kv_bits=kv_bits, quick=quick, without=without, with_=with_,
        calibration_tokens=calibration_tokens, max_kl=max_kl, soc=soc, out=out,
        **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    show_made(made, json)


@command("compile", "Make")
def compile_binaries(
    bundle: o.BundleFolder,
    soc: Annotated[str, Option(metavar="CHIP", help=f"The chip: {o.CHIP_NAMES}.")],
    json: o.Json = False,
) -> None:
    """Add context binaries for a chip to a bundle."""
    show_made(api.compile(bundle, soc=soc), json)
