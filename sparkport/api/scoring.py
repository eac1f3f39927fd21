"""Compare a bundle's logits with fp32 transformers'."""

import math
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from sparkport.api.arguments import Count, File, Files, SourceFlags, path, paths, public, source_of
from sparkport.api.choices import choose_settings
from sparkport.export.floats import export_bundle
from sparkport.export.weights import CheckpointWeights
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.choice import backend_for
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Gelu
from sparkport.runtime.bundle.signature import Layout
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import check_writable, replacing
from sparkport.validate import parity
from sparkport.validate.evaluate import Evaluation, reference_logits, score_windows
from sparkport.validate.result import write_result
from sparkport.validate.saved_reference import SavedReference
from sparkport.validate.source import source_for


@public
def evaluate(
    bundle: File,
    *,
    text: Files = None,
    windows: Count | None = None,
    window_tokens: Count | None = None,
    backend: str = "cpu",
    soc: str | None = None,
    max_kl: float | None = None,
    min_snr: float | None = None,
    reference: File | None = None,
    save_reference: File | None = None,
    **source: Unpack[SourceFlags],
) -> Evaluation:
    """Score a bundle on held-out text: KL, top-1, perplexity and SNR. `failure` names a limit that was missed."""
    opened = Bundle(bundle)
    opened.require_whole()
    if save_reference:
        check_writable(path(save_reference))
    with backend_for(opened, backend, soc) as running:
        if reference:
            saved = SavedReference(path(reference), opened)
            if text or (window_tokens and window_tokens != saved["windows"].shape[1]):
                raise SparkportError("--reference brings its own windows. Leave out --text and --window-tokens.")
        else:
            saved = reference_logits(opened, source_for(opened, source_of(source)), paths(text), windows, window_tokens)
        if save_reference:
            with replacing(path(save_reference)) as scratch:
                shutil.copyfile(saved.path, scratch)
        result = score_windows(opened, running, saved, windows)
    if max_kl is not None and result.kl > max_kl:
        return result.replace(failure=f"KL is above --max-kl {max_kl}")
    return result.replace(failure=_snr_failure(result.snr_db if math.isfinite(result.kl) else math.nan, min_snr))


@public
def verify(
    bundle: File | None = None,
    *,
    layers: str | None = None,
    lm_head: bool | None = None,
    context: int | None = None,
    cache_layout: Layout | None = None,
    gelu: Gelu | None = None,
    text: Files = None,
    backend: str = "cpu",
    soc: str | None = None,
    min_snr: float | None = None,
    reference: File | None = None,
    save_reference: File | None = None,
    out: File = "export_parity.json",
    **source: Unpack[SourceFlags],
) -> parity.Parity:
    """Compare the next token's logits, on the reference's KV cache. Without a bundle, a float export is checked."""
    for file in filter(None, (out, save_reference)):
        check_writable(path(file))
    if reference and (text or save_reference or not bundle):
        raise SparkportError("--reference stands for the model and its text. Pass it with --bundle alone.")
    flags = {"context": context, "cache_layout": cache_layout, "gelu": gelu}
    given: dict[str, object] = {name: value for name, value in flags.items() if value is not None}
    with ExitStack() as stack:
        if bundle:
            opened = Bundle(bundle)
            if layers:
                given["layers"] = choose_settings(opened.spec, layers, None).layers
            for name, value in given.items():
                if (built := getattr(opened.settings, name)) != value:
                    flag = "--" + name.replace("_", "-")
                    raise SparkportError(f"The bundle was made with {flag} {built}, not {value}. Leave {flag} out.")
            running = stack.enter_context(backend_for(opened, backend, soc))
            checkpoint = None if reference else source_for(opened, source_of(source)).checkpoint
        else:
            running = stack.enter_context(open_backend(backend, soc))
            checkpoint = open_checkpoint(source_of(source))
            settings = choose_settings(checkpoint.spec, layers or "all", lm_head, **given)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sparkport-")))
            opened = export_bundle(CheckpointWeights(checkpoint, settings), settings, scratch / "bundle")
        if checkpoint is None:
            assert reference is not None
            result = parity.verify_saved(opened, running, SavedReference(path(reference), opened))
        else:
            fp32 = Reference(checkpoint)
            prompted = parity.run_reference(opened, fp32, parity.prompt_tokens(opened, fp32, paths(text)))
            if save_reference:
                parity.save_prompted(path(save_reference), opened, prompted)
            result = parity.verify_step(opened, running, prompted, fp32)
    result = result.replace(failure=_snr_failure(result.logits_snr_db, min_snr))
    write_result(path(out), result)
    return result


def _snr_failure(snr_db: float, least: float | None) -> str | None:
    if not math.isfinite(snr_db):
        return "the logits are not finite"
    return f"{snr_db:.1f} dB is below --min-snr {least:g}" if least is not None and snr_db < least else None
