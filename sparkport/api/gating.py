"""The checks before publishing."""

from functools import partial
from typing import Annotated, Unpack

from pydantic import Field

from sparkport.api.arguments import Count, File, Files, SourceFlags, path, paths, public, source_of
from sparkport.api.outputs import guard_outputs
from sparkport.api.scoring import Limit
from sparkport.export.genai.record import is_genai_package
from sparkport.runtime.backends.choice import backend_for
from sparkport.runtime.bundle.bundle import MANIFEST, Bundle
from sparkport.runtime.errors import DamagedBundle, SparkportError
from sparkport.runtime.files import check_writable
from sparkport.validate.gate.bundles import BundleGate, damaged_bundle
from sparkport.validate.gate.cases import read_cases
from sparkport.validate.gate.checkpoints import gate_packed
from sparkport.validate.gate.expected import Expected
from sparkport.validate.gate.limits import limits_for
from sparkport.validate.gate.record import VALIDATION, Validation
from sparkport.validate.held_out import hold_out
from sparkport.validate.result import write_result
from sparkport.validate.saved_reference import SavedReference
from sparkport.validate.source import source_for


@public
def gate(
    bundle: File,
    *,
    source: File | None = None,
    cases: File | None = None,
    text: Files = None,
    windows: Count | None = None,
    window_tokens: Count | None = None,
    max_kl: Limit | None = None,
    min_top1: Annotated[float, Field(ge=0)] | None = None,
    backend: str = "cpu",
    soc: str | None = None,
    reference: File | None = None,
    save_reference: File | None = None,
    **flags: Unpack[SourceFlags],
) -> Validation:
    """Check a bundle, a package or a packed checkpoint, and write validation.json into its folder."""
    folder, given = path(bundle), source_of(flags)
    out, asked = folder / VALIDATION, read_cases(path(cases)) if cases else None
    check_writable(out)
    guard_outputs(save_reference, inputs=[bundle, source, flags, text, cases, reference])
    if min_top1 is not None and min_top1 > 1:
        raise SparkportError(f"--min-top1 is a share between 0 and 1, not {min_top1:g}. For 95% write 0.95.")
    if reference and (text or window_tokens or save_reference):
        raise SparkportError("--reference brings its own windows. Leave out --text, --window-tokens, --save-reference.")

    for_bundles = (text, windows, window_tokens, save_reference, given.named, given.revision, given.adapter)
    if is_genai_package(folder):
        if cases or any(for_bundles):
            raise SparkportError(
                "A package is gated against its bundle or a saved reference. "
                "Pass only --source, --reference, --backend, --soc, --max-kl, --min-top1."
            )
        from sparkport.api.packaging import gate_package

        return gate_package(
            folder, source=source, backend=backend, soc=soc, reference=reference, max_kl=max_kl, min_top1=min_top1
        )

    def of_checkpoint() -> Validation:
        if source is None:
            raise SparkportError(f"{folder} is a checkpoint, not a bundle. Name its original with --source.")
        if backend != "cpu" or any((soc, reference, *for_bundles)) or (max_kl, min_top1) != (None, None):
            raise SparkportError("A checkpoint is gated on the CPU, against its original. Pass only --source, --cases.")
        return gate_packed(folder, str(source), asked)

    def of_bundle() -> Validation:
        try:
            opened = Bundle(folder)
        except DamagedBundle as error:
            return damaged_bundle(folder, backend, str(error))
        opened.require_whole()
        opened.require_weights()
        if source and given.model:
            raise SparkportError("For a bundle, --source is another name of --model. Pass one of them.")
        saved = SavedReference.of(path(reference), opened) if reference else None
        original = source_for(opened, given.replace(model=given.model or (source and str(source))))
        if saved is None:
            original.reference  # noqa: B018  # refused now, if it is missing
        opened.check_fits(saved.windows.shape[1] if saved else window_tokens or 0, "A window")
        expected = Expected(opened, original, saved, path(save_reference))
        limits = limits_for(opened.settings.recipe, opened.manifest.format_version, max_kl, min_top1)
        held_out = partial(hold_out, opened, paths(text), windows, window_tokens)
        with backend_for(opened, backend, soc) as running:
            return BundleGate(opened, running, backend, expected, limits, held_out, asked, windows).run()

    result = of_checkpoint() if (folder / "config.json").exists() and not (folder / MANIFEST).exists() else of_bundle()
    write_result(out, result)
    return result
