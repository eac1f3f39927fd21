from typing import Annotated

from typer import Option

from sparkport import options as o


def build(
    model: o.Model = None,
    config: o.Config = None,
    weights: o.WeightsFolder = None,
    layers: o.Layers = "all",
    lm_head: o.LmHead = None,
    context: o.Context = 1024,
    cache_layout: o.CacheLayout = "auto",
    gelu: o.Gelu = "exact",
    chunk: o.Chunk = 128,
    draft: o.Draft = 8,
    simplify: o.Simplify = False,
    recipe: o.Recipe = "w8a16",
    kv_bits: o.KvBits = None,
    text: o.Text = None,
    quick: o.Quick = False,
    without: o.Without = None,
    with_: o.With = None,
    calibration_tokens: o.CalibrationTokens = None,
    max_kl: o.MaxKl = None,
    soc: Annotated[str | None, Option(help="Also compile context binaries for this chip, such as 8elite.")] = None,
    out: o.OutFolder = None,
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """From a checkpoint to a bundle that generates text: export, calibrate and compile."""
    from export.staging import check_destination
    from export.weights import CheckpointWeights
    from models.source import open_checkpoint
    from runtime.chips import find_chip
    from sparkport.choices import choose_recipe, choose_settings, default_out, graph_widths, with_recipe
    from sparkport.output import show_bundle
    from sparkport.pipeline import Job

    chip = find_chip(soc) if soc else None
    chosen = choose_recipe(recipe, chip, kv_bits, quick, without, with_, calibration_tokens)
    checkpoint = open_checkpoint(model, config=config, weights=weights)
    shape = {"context": context, "cache_layout": cache_layout, "gelu": gelu, **graph_widths(chunk, draft)}
    settings = with_recipe(choose_settings(checkpoint.spec, layers, lm_head, **shape), chosen)
    out = out or default_out(checkpoint.name, checkpoint.spec, settings)
    check_destination(out)
    job = Job(CheckpointWeights(checkpoint, settings), lambda: checkpoint, settings, chosen, out, chip, simplify)
    made, more = job.run(text or (), (), max_kl, trust_remote_code)
    show_bundle(made, json, **more)
