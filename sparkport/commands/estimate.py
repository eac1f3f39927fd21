from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from sparkport import options as o


def estimate(
    call: Context,
    bundle: Annotated[Path | None, Argument(help="A bundle's folder; or pass --config.", callback=o.home)] = None,
    model: o.Model = None,
    config: o.Config = None,
    layers: o.Layers = "all",
    lm_head: o.LmHead = None,
    context: o.Context = 1024,
    cache_layout: o.CacheLayout = "auto",
    gelu: o.Gelu = "exact",
    chunk: o.Chunk = 128,
    draft: o.Draft = 8,
    recipe: o.Recipe = "w8a16",
    kv_bits: o.KvBits = None,
    without: o.Without = None,
    with_: o.With = None,
    json: o.Json = False,
) -> None:
    """Estimate NPU cycles and memory traffic without a device; from a config alone, without weights either."""
    from calibration.sketch import estimate_sketch
    from models.source import open_checkpoint
    from runtime.bundle import Bundle
    from runtime.errors import SparkportError
    from runtime.estimate import Cost, estimate_bundle
    from sparkport.choices import choose_recipe, choose_settings, graph_widths, with_recipe
    from sparkport.output import show, size

    if bundle:
        flags = [name for name in call.params if name not in ("bundle", "json")]
        if given := [name for name in flags if getattr(call.get_parameter_source(name), "name", "") != "DEFAULT"]:
            flag = "--" + given[0].strip("_").replace("_", "-")
            raise SparkportError(f"A bundle has its own settings. Leave out either {flag} or the bundle.")
        result = estimate_bundle(Bundle(bundle))
    else:
        chosen = choose_recipe(recipe, None, kv_bits, without=without, with_=with_)
        checkpoint = open_checkpoint(model, config=config)
        shape = {"context": context, "cache_layout": cache_layout, "gelu": gelu, **graph_widths(chunk, draft)}
        settings = with_recipe(choose_settings(checkpoint.spec, layers, lm_head, **shape), chosen)
        result = estimate_sketch(checkpoint.name, checkpoint.spec, settings, chosen)

    def row(name: str, cost: Cost) -> str:
        sizes = "".join(f"{size(count):>12}" for count in (cost.read_bytes, cost.floor_bytes, cost.spill_bytes))
        return f"{name:<30}{cost.cycles:>13,}{sizes}"

    totals = {"a decoded token": result.decode, "a speculative pass": result.draft, "a prefill chunk": result.prefill}
    lines = [
        f"{result.model} {result.settings.recipe}{' (random weights)' * result.random_weights}, context "
        f"{result.settings.context}: estimated by QNN {result.qnn_version} for HTP 73, not measured on a device",
        f"{'':<30}{'cycles':>13}{'read':>12}{'floor':>12}{'spilled':>12}",
        *(row(cost.graph, cost) for cost in result.graphs),
        *(row(name, cost) for name, cost in totals.items() if cost),
        f"Decode: {result.decode_cycles_per_token / 1e6:.2f} million cycles a token, "
        f"reading {result.decode_read_over_floor:.3f} times the floor",
    ]
    if result.prefill_cycles_per_token:
        lines.append(f"Prefill: {result.prefill_cycles_per_token / 1e6:.3f} million cycles a token")
    show(result, lines, json)
