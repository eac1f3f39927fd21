"""Make a bundle."""

from typing import Annotated, Literal, Unpack

from pydantic import Field

from sparkport.api.arguments import File, Files, Names, SourceFlags, path, paths, public, source_of
from sparkport.api.choices import choose_recipe, choose_settings, default_out, graph_sizes, with_recipe
from sparkport.api.limits import check_sizes, suit_to_weights
from sparkport.api.outputs import guard_outputs
from sparkport.api.pipeline import Job
from sparkport.api.summary import Made, summarise
from sparkport.export.floats import export_bundle, export_graph
from sparkport.export.staging import BUNDLE
from sparkport.export.weights import BundleWeights, CheckpointWeights
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Gelu
from sparkport.runtime.bundle.signature import CacheLayout, Geometry
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import check_model, find_chip
from sparkport.runtime.npu.compiler import compile_bundle
from sparkport.runtime.publishing import check_destination
from sparkport.validate.source import LazySource, source_for

Tokens = Annotated[int, Field(ge=16)] | None


@public
def build(
    *,
    layers: str = "all",
    lm_head: bool | None = None,
    context: int = 1024,
    cache_layout: CacheLayout = "auto",
    gelu: Gelu = "exact",
    chunk: int | None = None,
    draft: Annotated[int, Field(ge=0, le=64)] | None = None,
    simplify: bool = False,
    recipe: File = "w8a16",
    kv_bits: Literal[8, 16] | None = None,
    text: Files = None,
    quick: bool = False,
    without: Names = None,
    with_: Names = None,
    calibration_tokens: Tokens = None,
    max_kl: float | None = None,
    soc: str | None = None,
    out: File | None = None,
    **source: Unpack[SourceFlags],
) -> Made:
    """Turn a checkpoint into a bundle that generates text: export, calibrate and, with `soc`, compile."""
    chip = find_chip(soc) if soc else None
    chosen = choose_recipe(recipe, chip, kv_bits, quick, without, with_, calibration_tokens)
    checkpoint = open_checkpoint(source_of(source))
    shape = {
        "context": context,
        "cache_layout": cache_layout,
        "gelu": gelu,
        **graph_sizes(checkpoint.spec, context, chunk, draft),
    }
    settings = with_recipe(choose_settings(checkpoint.spec, layers, lm_head, **shape), chosen)
    check_sizes(checkpoint, settings, chip)
    out = path(out) or default_out(checkpoint.name, checkpoint.spec, settings)
    guard_outputs(folder=out, inputs=[source, text, recipe])
    check_destination(out, BUNDLE)
    weights, lazy = CheckpointWeights(checkpoint, settings), LazySource(checkpoint.source, lambda: checkpoint)
    settings = suit_to_weights(weights, settings, chosen, chip)
    made, budget = Job(weights, lazy, settings, chosen, out, chip, simplify, quick).run(paths(text), (), max_kl)
    return summarise(made, **budget)


@public
def export(
    *,
    layers: str = "all",
    lm_head: bool | None = None,
    context: int = 1024,
    cache_layout: CacheLayout = "auto",
    gelu: Gelu = "exact",
    simplify: bool = False,
    out: File | None = None,
    **source: Unpack[SourceFlags],
) -> Made:
    """Export layers as float decode graphs: a bundle, or one file if `out` ends in .onnx."""
    checkpoint = open_checkpoint(source_of(source))
    settings = choose_settings(checkpoint.spec, layers, lm_head, context=context, cache_layout=cache_layout, gelu=gelu)
    check_sizes(checkpoint, settings, None)
    out = path(out) or default_out(checkpoint.name, checkpoint.spec, settings)
    if out.suffix.lower() != ".onnx":
        guard_outputs(folder=out, inputs=[source])
        check_destination(out, BUNDLE)
        return summarise(export_bundle(CheckpointWeights(checkpoint, settings), settings, out, simplify=simplify))
    guard_outputs(out, f"{out}.data", inputs=[source])
    files = export_graph(CheckpointWeights(checkpoint, settings), settings, out, simplify=simplify)
    return Made(
        **settings.model_dump(),
        model=checkpoint.name,
        random_weights=checkpoint.random,
        files={str(file): file.stat().st_size for file in files},
        kv_bytes=Geometry(checkpoint.spec, context, cache_layout).kv_bytes(settings.layer_range),
    )


@public
def calibrate(
    bundle: File,
    *,
    acts: Files = None,
    text: Files = None,
    recipe: File = "w8a16",
    kv_bits: Literal[8, 16] | None = None,
    quick: bool = False,
    without: Names = None,
    with_: Names = None,
    calibration_tokens: Tokens = None,
    max_kl: float | None = None,
    soc: str | None = None,
    out: File | None = None,
    **source: Unpack[SourceFlags],
) -> Made:
    """Turn a float bundle into a QDQ bundle, on captured activations or on text."""
    if acts and text:
        raise SparkportError("Both --acts and --text give samples. Pass one or the other.")
    chip = find_chip(soc) if soc else None
    chosen = choose_recipe(recipe, chip, kv_bits, quick, without, with_, calibration_tokens)
    floats = Bundle(bundle)
    if chip:
        check_model(chip, floats.spec)
    settings = with_recipe(floats.settings, chosen)
    out = path(out) or default_out(floats.manifest.source.name, floats.spec, settings)
    guard_outputs(folder=out, inputs=[bundle, source, text, acts, recipe])
    check_destination(out, BUNDLE)
    weights = BundleWeights(floats)
    settings = suit_to_weights(weights, settings, chosen, chip)
    job = Job(weights, source_for(floats, source_of(source)), settings, chosen, out, chip, quick=quick)
    made, budget = job.run(paths(text), paths(acts), max_kl)
    return summarise(made, **budget)


@public
def compile(bundle: File, *, soc: str) -> Made:
    """Add context binaries for a chip to a bundle."""
    opened = Bundle(bundle)
    opened.require_weights()
    return summarise(compile_bundle(opened, find_chip(soc)))
