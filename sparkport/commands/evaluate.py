import math
import shutil
from typing import Annotated

from typer import Exit, Option

from sparkport import options as o


def evaluate(
    bundle: o.BundleFolder,
    text: o.Text = None,
    windows: Annotated[int | None, Option(min=1, help="By default 8.")] = None,
    window_tokens: Annotated[int | None, Option(min=3, help="By default 256, or the context if shorter.")] = None,
    backend: o.Backend = "cpu",
    soc: o.Soc = None,
    max_kl: Annotated[float | None, Option(help="Exit 1 above this mean KL.")] = None,
    min_snr: Annotated[float | None, Option(help="Exit 1 below this many dB.")] = None,
    reference: o.ReferenceFile = None,
    save_reference: o.SaveReference = None,
    model: o.Model = None,
    config: o.Config = None,
    weights: o.WeightsFolder = None,
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """Score a bundle on held-out text against fp32 transformers: KL, top-1, perplexity and SNR."""
    from models.reference import Reference
    from runtime.bundle import Bundle
    from runtime.errors import SparkportError
    from runtime.files import check_writable, replacing
    from runtime.progress import note
    from sparkport.backend import backend_for
    from sparkport.output import show
    from validate.evaluate import evaluate, reference_logits
    from validate.saved import SavedReference
    from validate.source import find_source

    opened = Bundle(bundle)
    opened.require_whole()
    if save_reference:
        check_writable(save_reference)
    with backend_for(opened, backend, soc) as running:
        if reference:
            saved = SavedReference(reference, opened)
            if text or (window_tokens and window_tokens != saved["windows"].shape[1]):
                raise SparkportError("--reference brings its own windows. Leave out --text and --window-tokens.")
        else:
            named = find_source(opened, model, config, weights) if model or config or weights else None
            saved = reference_logits(
                opened,
                lambda: Reference(named or find_source(opened), trust_remote_code),
                text or (),
                windows,
                window_tokens,
                cached=not trust_remote_code,
            )
        if save_reference:
            with replacing(save_reference) as scratch:
                shutil.copyfile(saved.path, scratch)
        result = evaluate(opened, running, saved, windows)

    lines = [
        f"{result.label()}: {result.windows} windows of {result.window_tokens} tokens ({result.text})",
        f"KL {result.kl:.5f} ± {result.kl_stderr:.5f}, 99th percentile {result.kl_p99:.5f}",
        f"Top-1 agreement {result.top1:.1%}, logits SNR {result.snr_db:.1f} dB",
        f"Perplexity {result.ppl:.3f} against {result.reference_ppl:.3f}: ratio {result.ppl_ratio:.4f}",
    ]
    if result.clipped is not None:
        worst = "".join(f"; {stage} {count}" for stage, count in result.clipped_stages.items())
        lines.append(f"Clipped {result.clipped:,} of {result.clipped_of:,} values in the {result.clipped_in}{worst}")
    show(result, lines, json)
    failures = {
        "the logits are not finite": not math.isfinite(result.kl + result.snr_db),
        f"KL is above --max-kl {max_kl}": max_kl is not None and not result.kl <= max_kl,
        f"the SNR is below --min-snr {min_snr}": min_snr is not None and not result.snr_db >= min_snr,
    }
    if failure := next((reason for reason, failed in failures.items() if failed), None):
        note(f"Failed: {failure}.")
        raise Exit(1)
