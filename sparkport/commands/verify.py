import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from sparkport import options as o


def verify(
    folder: Annotated[Path | None, Argument(metavar="[BUNDLE]", help="The same as --bundle.")] = None,
    bundle: Annotated[Path | None, Option(help="A bundle. Without it, a float export of the model is checked.")] = None,
    model: o.Model = None,
    config: o.Config = None,
    weights: o.WeightsFolder = None,
    layers: Annotated[str | None, Option(help="all (the default), A:B, sliding or full.")] = None,
    lm_head: o.LmHead = None,
    context: Annotated[int | None, Option(min=1, help="The prompt's length; by default 1024.")] = None,
    cache_layout: Annotated[Literal["auto", "ring", "roll"] | None, Option(help="By default auto.")] = None,
    gelu: Annotated[Literal["exact", "tanh", "sigmoid"] | None, Option(help="By default exact.")] = None,
    text: o.Text = None,
    backend: o.Backend = "cpu",
    soc: o.Soc = None,
    min_snr: Annotated[float | None, Option(help="Exit 1 below this many dB.")] = None,
    reference: o.ReferenceFile = None,
    save_reference: o.SaveReference = None,
    out: Annotated[Path, Option(help="The JSON report.", callback=o.home)] = Path("export_parity.json"),
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """Compare the next token's logits with fp32 transformers, on the reference's KV cache."""
    from export.floats import export_bundle
    from export.weights import CheckpointWeights
    from models.reference import Reference
    from models.source import open_checkpoint
    from runtime.backends import open_backend
    from runtime.bundle import Bundle
    from runtime.errors import SparkportError
    from runtime.files import check_writable, write_text
    from runtime.progress import note
    from sparkport.backend import backend_for
    from sparkport.choices import choose_settings
    from sparkport.output import as_json, kv_line, show
    from validate import parity
    from validate.saved import SavedReference
    from validate.source import find_source

    for path in filter(None, (out, save_reference)):
        check_writable(path)
    if reference and (text or save_reference or not (bundle or folder)):
        raise SparkportError("--reference stands for the model and its text. Pass it with --bundle alone.")
    flags = {"context": context, "cache_layout": cache_layout, "gelu": gelu}
    given: dict[str, object] = {name: value for name, value in flags.items() if value is not None}
    with ExitStack() as stack:
        if path_given := bundle or folder:
            opened = Bundle(path_given)
            if layers:
                given["layers"] = choose_settings(opened.spec, layers, None).layers
            for name, value in given.items():
                if (built := getattr(opened.settings, name)) != value:
                    flag = "--" + name.replace("_", "-")
                    raise SparkportError(f"The bundle was made with {flag} {built}, not {value}. Leave {flag} out.")
            running = stack.enter_context(backend_for(opened, backend, soc))
            checkpoint = None if reference else find_source(opened, model, config, weights)
        else:
            running = stack.enter_context(open_backend(backend, soc))
            checkpoint = open_checkpoint(model, config=config, weights=weights)
            settings = choose_settings(checkpoint.spec, layers or "all", lm_head, **given)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sparkport-")))
            opened = export_bundle(CheckpointWeights(checkpoint, settings), settings, scratch / "bundle")
        if checkpoint is None:
            assert reference is not None
            result = parity.verify_saved(opened, running, SavedReference(reference, opened))
        else:
            fp32 = Reference(checkpoint, trust_remote_code)
            prompted = parity.run_reference(opened, fp32, parity.prompt_tokens(opened, fp32, text or ()))
            if save_reference:
                parity.save_prompted(save_reference, opened, prompted)
            result = parity.verify_step(opened, running, prompted, fp32)

    write_text(out, as_json(result) + "\n")
    lines = [
        f"{result.label()}, after {result.context} tokens",
        f"Logits SNR {result.logits_snr_db:.1f} dB, largest difference {result.max_abs_diff:.3g}",
        f"Top token {result.export_top1}, the reference's {result.ref_top1}; "
        f"the top five {'agree' if result.top5_agree else 'differ'}",
        kv_line(result.kv_bytes),
        f"Wrote {out}",
    ]
    show(result, lines, json)
    if not math.isfinite(result.logits_snr_db):
        note("Failed: the logits are not finite.")
        raise Exit(1)
    if min_snr is not None and not result.logits_snr_db >= min_snr:
        note(f"Failed: {result.logits_snr_db:.1f} dB is below --min-snr {min_snr:g}.")
        raise Exit(1)
