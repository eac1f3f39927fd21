from pathlib import Path
from typing import Annotated

from typer import Option

from sparkport import options as o


def capture(
    model: o.Model = None,
    config: o.Config = None,
    weights: o.WeightsFolder = None,
    layers: o.Layers = "all",
    context: o.Context = 1024,
    cache_layout: o.CacheLayout = "auto",
    text: o.Text = None,
    samples: Annotated[int, Option(min=1, max=1 << 16, help="Three positions are taken of each passage.")] = 15,
    out: Annotated[Path | None, Option(help="The npz file; by default under out/.", callback=o.home)] = None,
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """Capture a slice's real inputs and its fp32 output, as an npz file."""
    from calibration.capture import capture_positions, write_capture
    from calibration.corpus import load_corpus
    from models.reference import Reference
    from models.source import open_checkpoint
    from runtime.files import check_writable
    from runtime.signature import Geometry, Signature
    from sparkport.choices import choose_settings, default_out
    from sparkport.output import show

    checkpoint = open_checkpoint(model, config=config, weights=weights)
    spec = checkpoint.spec
    settings = choose_settings(spec, layers, False, context=context, cache_layout=cache_layout)
    out = out or Path(str(default_out(checkpoint.name, spec, settings)).removesuffix("fp32") + "acts.npz")
    check_writable(out)
    corpus = load_corpus(text or (), checkpoint.vocabulary(), spec.vocab, samples * (context + 1))
    checkpoint.require(name for layer in range(settings.layers[1]) for name in spec.layer_shapes(layer))
    signature = Signature(Geometry(spec, context, cache_layout), settings.layer_range)
    arrays = write_capture(Reference(checkpoint, trust_remote_code), signature, corpus, samples, out)
    positions = capture_positions(signature)[:samples]
    lines = [f"  {name:<12} {list(a.shape)!s:<24} largest magnitude {a.max_abs:.4g}" for name, a in arrays.items()]
    heading = f"Wrote {out}: {samples} samples ({corpus.name}) at positions {', '.join(map(str, positions))}"
    result = {"file": out, "random_weights": checkpoint.random, "positions": positions, "arrays": arrays}
    show(result, [heading, *lines], json)
