"""Compare a bundle's logits with fp32 transformers'."""

import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Unpack

from pydantic import Field, FiniteFloat

from sparkport.api.arguments import Count, File, Files, SourceFlags, path, paths, public, source_of
from sparkport.api.choices import choose_settings
from sparkport.api.outputs import guard_outputs
from sparkport.export.floats import export_bundle
from sparkport.export.genai.package import Package, open_folder
from sparkport.export.weights import CheckpointWeights
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.choice import backend_for
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Gelu
from sparkport.runtime.bundle.signature import CacheLayout
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.package.model import PackageModel
from sparkport.runtime.progress import note
from sparkport.validate import parity
from sparkport.validate.evaluate import reference_logits, score_windows
from sparkport.validate.held_out import hold_out
from sparkport.validate.packages import described, score_package
from sparkport.validate.result import write_result
from sparkport.validate.saved_reference import SavedReference
from sparkport.validate.schedules import named_graph
from sparkport.validate.scores import Evaluation
from sparkport.validate.source import source_for

Limit = Annotated[FiniteFloat, Field(ge=0)]


@public
def evaluate(
    bundle: File,
    *,
    text: Files = None,
    windows: Count | None = None,
    window_tokens: Count | None = None,
    position: Annotated[int, Field(ge=0)] = 0,
    graph: str | None = None,
    backend: str = "cpu",
    soc: str | None = None,
    max_kl: Limit | None = None,
    min_snr: FiniteFloat | None = None,
    reference: File | None = None,
    save_reference: File | None = None,
    **source: Unpack[SourceFlags],
) -> Evaluation:
    """Score a bundle on held-out text: KL, top-1, perplexity and SNR. `failure` names a limit that was missed."""
    opened = open_folder(bundle)
    opened.require_whole()
    guard_outputs(save_reference, inputs=[bundle, source, text, reference])
    if graph and isinstance(opened, Package):
        raise SparkportError("A package chooses its graphs itself. Leave out --graph.")
    with opened.load(backend, soc) if isinstance(opened, Package) else backend_for(opened, backend, soc) as running:
        if reference:
            saved = SavedReference.of(path(reference), opened)
            size = saved.windows.shape[1] - saved.header.position
            if text or window_tokens not in (None, size) or position not in (0, saved.header.position):
                raise SparkportError(
                    "The --reference file already holds the text to score. Leave out --text, --window-tokens and "
                    "--position."
                )
        else:
            held_out = hold_out(opened, paths(text), windows, window_tokens, position)
            named_graph(opened, graph, len(held_out.windows[0]))
            saved = reference_logits(opened, source_for(described(opened), source_of(source)), held_out)
        if save_reference:
            saved.copy(path(save_reference), {})
        if isinstance(running, PackageModel):
            result = score_package(running, saved, windows)
        else:
            result = score_windows(opened, running, saved, windows, graph)
    if result.calibration_text:
        note("Warning: this is the calibration text, so the figures flatter the bundle. Evaluate on other text.")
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
    cache_layout: CacheLayout | None = None,
    gelu: Gelu | None = None,
    text: Files = None,
    backend: str = "cpu",
    soc: str | None = None,
    min_snr: FiniteFloat | None = None,
    reference: File | None = None,
    save_reference: File | None = None,
    out: File = "export_parity.json",
    **source: Unpack[SourceFlags],
) -> parity.Parity:
    """Compare the next token's logits, on the reference's KV cache. Without a bundle, a float export is checked."""
    guard_outputs(out, save_reference, inputs=[bundle, source, text, reference])
    if reference and (text or save_reference or not bundle):
        raise SparkportError("--reference takes the place of the model and its text. Pass it with --bundle alone.")
    flags = {"context": context, "cache_layout": cache_layout, "gelu": gelu}
    passed: dict[str, object] = {name: value for name, value in flags.items() if value is not None}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sparkport-")))
        if bundle:
            opened = Bundle(bundle)
            if lm_head not in (None, opened.settings.head):
                raise SparkportError(
                    f"The bundle has {'no' if lm_head else 'a'} head. Leave out --lm-head and --no-lm-head."
                )
            if layers:
                passed["layers"] = choose_settings(opened.spec, layers, None).layers
            for name, value in passed.items():
                if (built := getattr(opened.settings, name)) != value:
                    flag = "--" + name.replace("_", "-")
                    raise SparkportError(f"The bundle was made with {flag} {built}, not {value}. Leave {flag} out.")
            running = stack.enter_context(backend_for(opened, backend, soc))
            checkpoint = None if reference else source_for(opened, source_of(source)).checkpoint
        else:
            running = stack.enter_context(open_backend(backend, soc))
            checkpoint = open_checkpoint(source_of(source))
            settings = choose_settings(checkpoint.spec, layers or "all", lm_head, **passed)
            opened = export_bundle(CheckpointWeights(checkpoint, settings), settings, scratch / "bundle")
        if checkpoint is None:
            assert reference is not None
            result = parity.verify_saved(opened, running, SavedReference.of(path(reference), opened))
        else:
            fp32 = Reference(checkpoint)
            if save_reference and not (opened.settings.head and opened.settings.layers[1] == opened.spec.layers):
                raise SparkportError(
                    "A saved reference cannot check a bundle that ends before the head. Leave out --save-reference."
                )
            tokens = parity.prompt_tokens(opened, fp32, paths(text))
            prompted = parity.run_reference(opened, fp32, tokens, path(save_reference) or scratch / "reference")
            result = parity.verify_step(opened, running, prompted, fp32)
    result = result.replace(failure=_snr_failure(result.logits_snr_db, min_snr))
    write_result(path(out), result)
    return result


def _snr_failure(snr_db: float, least: float | None) -> str | None:
    if not math.isfinite(snr_db):
        return "the logits are not finite"
    return f"{snr_db:.1f} dB is below --min-snr {least:g}" if least is not None and snr_db < least else None
