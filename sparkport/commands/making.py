from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import kv_line, quote, show, size
from sparkport.runtime.errors import SparkportError

if TYPE_CHECKING:
    from sparkport.api.summary import Made


@command("build")
def build(
    soc: Annotated[str | None, Option(metavar="CHIP", help=f"Also compile for a chip: {o.CHIP_NAMES}.")] = None,
    layers: o.Layers = "all", lm_head: o.LmHead = None, context: o.Context = 1024, cache_layout: o.CacheLayout = "auto",
    gelu: o.Gelu = "exact", chunk: o.Chunk = None, draft: o.Draft = None, simplify: o.Simplify = False,
    recipe: o.Recipe = "w8a16", kv_bits: o.KvBits = None, text: o.Text = None, quick: o.Quick = False,
    without: o.Without = None, with_: o.With = None, calibration_tokens: o.Tokens = None, max_kl: o.MaxKl = None,
    out: o.Out = None, model: o.Model = None, config: o.Config = None, weights: o.Weights = None,
    revision: o.Revision = None, adapter: o.Adapter = None, trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Turn a checkpoint into a bundle: export, calibrate and, with --soc, compile."""
    made = api.build(
        soc=soc, layers=layers, lm_head=lm_head, context=context, cache_layout=cache_layout, gelu=gelu, chunk=chunk,
        draft=draft, simplify=simplify, recipe=recipe, kv_bits=kv_bits, text=text, quick=quick, without=without,
        with_=with_, calibration_tokens=calibration_tokens, max_kl=max_kl, out=out,
        **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    show(made, _lines(made), json)


@command("export")
def export(
    out: Annotated[Path | None, Option(help="A bundle's folder, or one .onnx file.")] = None,
    layers: o.Layers = "all", lm_head: o.LmHead = None, context: o.Context = 1024, cache_layout: o.CacheLayout = "auto",
    gelu: o.Gelu = "exact", simplify: o.Simplify = False, model: o.Model = None, config: o.Config = None,
    weights: o.Weights = None, revision: o.Revision = None, adapter: o.Adapter = None,
    trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Export layers as float ONNX decode graphs."""
    made = api.export(
        out=out, layers=layers, lm_head=lm_head, context=context, cache_layout=cache_layout, gelu=gelu,
        simplify=simplify, **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    show(made, _lines(made), json)


@command("calibrate")
def calibrate(
    bundle: o.BundleFolder,
    more_acts: Annotated[list[Path] | None, Argument(hidden=True, metavar="")] = None,
    acts: Annotated[list[Path] | None, Option(help="One or more npz files that `capture` wrote.")] = None,
    text: o.Text = None, recipe: o.Recipe = "w8a16", kv_bits: o.KvBits = None, quick: o.Quick = False,
    without: o.Without = None, with_: o.With = None, calibration_tokens: o.Tokens = None, max_kl: o.MaxKl = None,
    soc: o.Soc = None, out: o.Out = None, model: o.Model = None, config: o.Config = None, weights: o.Weights = None,
    revision: o.Revision = None, adapter: o.Adapter = None, trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Quantise a float bundle, on captured activations or on text."""
    if more_acts and not acts:
        raise SparkportError(f"Unexpected argument {more_acts[0]}. Put --acts or --text before it.")
    acts = [*(acts or ()), *(more_acts or ())]
    made = api.calibrate(
        bundle, acts=acts, text=text, recipe=recipe, kv_bits=kv_bits, quick=quick, without=without, with_=with_,
        calibration_tokens=calibration_tokens, max_kl=max_kl, soc=soc, out=out,
        **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    show(made, _lines(made), json)


@command("compile")
def compile_binaries(
    bundle: o.BundleFolder,
    soc: Annotated[str, Option(metavar="CHIP", help=f"The chip: {o.CHIP_NAMES}.")],
    json: o.Json = False,
) -> None:
    """Compile a bundle for a chip, and add the context binaries to it."""
    made = api.compile(bundle, soc=soc)
    show(made, _lines(made), json)


def _lines(made: "Made") -> Iterator[str]:
    if made.bundle is None:
        yield from (f"Wrote {file} ({size(count)})" for file, count in made.files.items())
        yield kv_line(made.kv_bytes)
        return
    from sparkport.runtime.bundle.bundle import Bundle

    manifest, folder = Bundle(made.bundle).manifest, quote(made.bundle)
    yield f"Wrote {made.bundle} ({size(sum(made.files.values()))})"
    yield (
        f"{made.model}{' (random weights)' * made.random_weights}, layers {made.layers[0]}:{made.layers[1]}"
        f"{' and the head' * made.head}, {made.recipe}, context {made.context} tokens"
    )
    for part in () if manifest.whole else manifest.slices:
        graphs = dict.fromkeys(graph.file for graph in part.graphs.values())
        yield f"  {', '.join(graphs)} + {size(made.files[part.weights])} of weights"
    yield from _quantisation(made)
    yield kv_line(made.kv_bytes)
    for soc in dict.fromkeys(binary.soc for binary in made.binaries):
        binaries = [binary for binary in made.binaries if binary.soc == soc]
        total = size(sum(made.files[binary.file] for binary in binaries))
        yield f"Compiled for {soc} with QNN {binaries[0].qnn_version}: {total} of context binaries"
    if not manifest.whole:
        yield f"Next, compare it with the source model: sparkport verify {folder}"
    elif made.recipe == "fp32" and not made.binaries:
        yield f"Next, quantise it: sparkport calibrate {folder}"
    else:
        yield f"Next, check it: sparkport gate {folder}"
        yield f"Then package it: sparkport package {folder} --out PACKAGE{' --soc CHIP' * (not made.soc)}"


def _quantisation(made: "Made") -> Iterator[str]:
    if not (calibration := made.calibration):
        return
    yield f"{made.bits_per_weight:.2f} bits a weight in the layers, {made.kv_bits}-bit KV cache"
    methods = ", ".join(made.methods) or "none"
    yield f"Calibrated on {calibration.tokens:,} tokens ({calibration.source}); methods: {methods}"
    yield from calibration.notes
    if measured := [(part.snr_db, part.name) for part in made.slices if part.snr_db is not None]:
        yield "Lowest held-out SNR of a slice, on cpu: {:.1f} dB ({})".format(*min(measured))
    else:
        yield "There were too few samples to hold any out, so no SNR was measured."
    if made.raised is not None:
        yield f"Held-out KL {made.kl:.5f} on cpu. Raised to 8 bits: {', '.join(made.raised) or 'nothing'}"
