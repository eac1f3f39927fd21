from pathlib import Path
from typing import Annotated

from typer import Option

from sparkport import options as o


def export(
    model: o.Model = None,
    config: o.Config = None,
    weights: o.WeightsFolder = None,
    layers: o.Layers = "all",
    lm_head: o.LmHead = None,
    context: o.Context = 1024,
    cache_layout: o.CacheLayout = "auto",
    gelu: o.Gelu = "exact",
    simplify: o.Simplify = False,
    out: Annotated[Path | None, Option(help="A bundle's folder, or one .onnx file.", callback=o.home)] = None,
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """Export layers as float ONNX decode graphs."""
    from export.floats import export_bundle, export_graph
    from export.staging import check_destination
    from export.weights import CheckpointWeights
    from models.source import open_checkpoint
    from runtime.signature import Geometry
    from sparkport.choices import choose_settings, default_out
    from sparkport.output import kv_line, show, show_bundle, size

    checkpoint = open_checkpoint(model, config=config, weights=weights)
    settings = choose_settings(checkpoint.spec, layers, lm_head, context=context, cache_layout=cache_layout, gelu=gelu)
    out = out or default_out(checkpoint.name, checkpoint.spec, settings)
    if out.suffix.lower() != ".onnx":
        check_destination(out)
        show_bundle(export_bundle(CheckpointWeights(checkpoint, settings), settings, out, simplify=simplify), json)
        return
    files = export_graph(CheckpointWeights(checkpoint, settings), settings, out, simplify=simplify)
    sizes = {str(file): file.stat().st_size for file in files}
    kv_bytes = Geometry(checkpoint.spec, context, cache_layout).kv_bytes(settings.layer_range)
    result = {"model": checkpoint.name, "random_weights": checkpoint.random, **settings.model_dump()}
    lines = [f"Wrote {file} ({size(count)})" for file, count in sizes.items()]
    show(result | {"files": sizes, "kv_bytes": kv_bytes}, [*lines, kv_line(kv_bytes)], json)
