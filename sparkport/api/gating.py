"""The checks before publishing."""

from typing import Unpack

from sparkport.api.arguments import Count, File, Files, SourceFlags, path, paths, public, source_of
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends.choice import backend_for
from sparkport.runtime.bundle.bundle import MANIFEST, Bundle
from sparkport.runtime.errors import DamagedBundle, SparkportError
from sparkport.runtime.files import check_writable
from sparkport.validate.evaluate import reference_logits
from sparkport.validate.gate.bundles import damaged_bundle, gate_bundle
from sparkport.validate.gate.cases import read_cases
from sparkport.validate.gate.checkpoints import gate_checkpoint
from sparkport.validate.gate.expected import Expected
from sparkport.validate.gate.record import VALIDATION, Validation
from sparkport.validate.parity import held_out_corpus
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
    backend: str = "cpu",
    soc: str | None = None,
    reference: File | None = None,
    save_reference: File | None = None,
    **flags: Unpack[SourceFlags],
) -> Validation:
    """Check a bundle, or a packed checkpoint against its `source`, and write validation.json into its folder."""
    folder, given = path(bundle), source_of(flags)
    out, asked = folder / VALIDATION, read_cases(path(cases)) if cases else None
    for file in filter(None, (out, path(save_reference))):
        check_writable(file)
    if reference and (text or window_tokens or save_reference):
        raise SparkportError("--reference brings its own windows. Leave out --text, --window-tokens, --save-reference.")

    def of_checkpoint() -> Validation:
        if source is None:
            raise SparkportError(f"{folder} is a checkpoint, not a bundle. Name its original with --source.")
        if backend != "cpu" or any((soc, text, windows, window_tokens, reference, save_reference, given.named)):
            raise SparkportError("A checkpoint is gated on the CPU, against its original. Pass only --source, --cases.")
        return gate_checkpoint(folder, open_checkpoint(folder), open_checkpoint(source), asked)

    def of_bundle() -> Validation:
        try:
            opened = Bundle(folder)
        except DamagedBundle as error:
            return damaged_bundle(folder, backend, str(error))
        opened.require_whole()
        saved = SavedReference(path(reference), opened) if reference else None
        original = source_for(opened, given.replace(model=given.model or (source and str(source))))
        expected = Expected(opened, original, saved, path(save_reference))
        expected.require()
        opened.check_fits(window_tokens or 0, "A window")
        if text:
            held_out_corpus(paths(text), opened.tokenizer, opened.spec.vocab, 0)

        def logits() -> SavedReference:
            return saved or reference_logits(opened, original, paths(text), windows, window_tokens)

        with backend_for(opened, backend, soc) as running:
            return gate_bundle(opened, running, backend, expected, logits, asked, windows)

    result = of_checkpoint() if (folder / "config.json").exists() and not (folder / MANIFEST).exists() else of_bundle()
    write_result(out, result)
    return result
