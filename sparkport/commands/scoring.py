from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import fail_with, kv_line, show
from sparkport.runtime.errors import SparkportError


@command("eval")
def evaluate(
    bundle: o.BundleOrPackage,
    position: Annotated[int, Option(min=0, help="Score each window after this many tokens of the text before it.")] = 0,
    graph: Annotated[str | None, Option(help="The graphs to score: prefill (the default), decode or draft.")] = None,
    max_kl: Annotated[float | None, Option(help="Exit 1 above this mean KL.")] = None,
    min_snr: Annotated[float | None, Option(help="Exit 1 if the logits' SNR is below this many dB.")] = None,
    windows: o.Windows = None, window_tokens: o.WindowTokens = None, text: o.Text = None, backend: o.Backend = "cpu",
    soc: o.Soc = None, reference: o.Reference = None, save_reference: o.SaveReference = None, model: o.Model = None,
    config: o.Config = None, weights: o.Weights = None, revision: o.Revision = None, adapter: o.Adapter = None,
    trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Score a bundle on held-out text against fp32 transformers: KL, top-1, perplexity and SNR."""
    result = api.evaluate(
        bundle, position=position, graph=graph, max_kl=max_kl, min_snr=min_snr, windows=windows,
        window_tokens=window_tokens, text=text, backend=backend, soc=soc, reference=reference,
        save_reference=save_reference, **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    scored = f"{result.windows} window{'s' * (result.windows > 1)} of {result.window_tokens} tokens"
    place = f" from position {result.position}" * bool(result.position)
    error = "" if result.kl_stderr is None else f" ± {result.kl_stderr:.5f}"
    lines = [
        f"{result.label()}: {scored}{place} through the {result.graph} graphs ({result.text})",
        f"KL {result.kl:.5f}{error} nats from the fp32 model, 99th percentile {result.kl_p99:.5f}",
        f"Top-1 agreement {result.top1:.1%}, logits SNR {result.snr_db:.1f} dB",
        f"Perplexity {result.ppl:.3f} against {result.reference_ppl:.3f} in fp32: ratio {result.ppl_ratio:.4f}",
        "KL by position: " + ", ".join(f"{band.kl:.5f} at {band.first}-{band.last}" for band in result.by_position),
    ]
    if result.clipped is not None:
        worst = "".join(f"; {count:,} in {stage}" for stage, count in result.clipped_stages.items())
        lines.append(f"Clipped {result.clipped:,} of {result.clipped_of:,} values in the {result.clipped_in}{worst}")
    show(result, lines, json)
    fail_with(result.failure)


@command("verify")
def verify(
    folder: Annotated[Path | None, Argument(metavar="[BUNDLE]", help="The same as --bundle.")] = None,
    bundle: Annotated[Path | None, Option(help="A bundle. Without it, a float export of the model is checked.")] = None,
    context: Annotated[int | None, Option(min=1, help="The prompt's length in tokens; by default 1024.")] = None,
    min_snr: Annotated[float | None, Option(help="Exit 1 if the logits' SNR is below this many dB.")] = None,
    out: Annotated[Path, Option(help="The JSON report.")] = Path("export_parity.json"),
    layers: o.AnyLayers = None, cache_layout: o.AnyLayout = None, gelu: o.AnyGelu = None, lm_head: o.LmHead = None,
    text: o.Text = None, backend: o.Backend = "cpu", soc: o.Soc = None, reference: o.Reference = None,
    save_reference: o.SaveReference = None, model: o.Model = None, config: o.Config = None, weights: o.Weights = None,
    revision: o.Revision = None, adapter: o.Adapter = None, trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Compare the next token's logits with fp32 transformers, on the reference's KV cache."""
    if folder and bundle and folder.expanduser().resolve() != bundle.expanduser().resolve():
        raise SparkportError(f"Two bundles were named, {folder} and --bundle {bundle}. Pass one; a model is --model.")
    bundle = bundle or folder
    result = api.verify(
        bundle, context=context, min_snr=min_snr, out=out, layers=layers, cache_layout=cache_layout, gelu=gelu,
        lm_head=lm_head, text=text, backend=backend, soc=soc, reference=reference, save_reference=save_reference,
        **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    lines = [
        f"{result.label()}, after {result.context} tokens",
        f"Logits SNR {result.logits_snr_db:.1f} dB, largest difference {result.max_abs_diff:.3g}",
        f"The top token's id is {result.export_top1}, and the reference's is {result.ref_top1}; the top five "
        f"{'agree' if result.top5_agree else 'differ'}",
        kv_line(result.kv_bytes),
        f"Wrote {out}",
    ]
    show(result, lines, json)
    fail_with(result.failure)
