from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from sparkport import options as o

if TYPE_CHECKING:
    from validate.gate.record import Validation


def gate(
    folder: Annotated[
        Path, Argument(metavar="BUNDLE", help="A bundle, or with --source a packed checkpoint.", callback=o.home)
    ],
    source: Annotated[str | None, Option(help="The original of an MLX or compressed-tensors checkpoint.")] = None,
    cases: Annotated[Path | None, Option(help="Chat cases in place of the built-in ones.", callback=o.home)] = None,
    text: o.Text = None,
    windows: Annotated[int | None, Option(min=1, help="By default 8.")] = None,
    window_tokens: Annotated[int | None, Option(min=3, help="By default 256, or the context if shorter.")] = None,
    backend: o.Backend = "cpu",
    soc: o.Soc = None,
    reference: o.ReferenceFile = None,
    save_reference: o.SaveReference = None,
    model: o.Model = None,
    config: o.Config = None,
    weights: o.WeightsFolder = None,
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """Run the checks before publishing, and write validation.json into the folder."""
    from models.source import open_checkpoint
    from runtime.bundle import MANIFEST, Bundle
    from runtime.errors import SparkportError
    from runtime.files import check_writable
    from sparkport.backend import backend_for
    from sparkport.output import show
    from sparkport.rungs import source_opener
    from validate.evaluate import reference_logits
    from validate.gate.bundles import damaged_bundle, gate_bundle
    from validate.gate.cases import read_cases
    from validate.gate.checkpoints import gate_checkpoint
    from validate.gate.expected import Expected
    from validate.gate.record import VALIDATION
    from validate.parity import held_out_corpus
    from validate.saved import SavedReference
    from validate.stored import write_result

    out, asked = folder / VALIDATION, read_cases(cases) if cases else None
    for path in filter(None, (out, save_reference)):
        check_writable(path)
    if reference and (text or window_tokens or save_reference):
        raise SparkportError("--reference brings its own windows. Leave out --text, --window-tokens, --save-reference.")

    def of_checkpoint() -> "Validation":
        if source is None:
            raise SparkportError(f"{folder} is a checkpoint, not a bundle. Name its original with --source.")
        if backend != "cpu" or any((soc, text, windows, window_tokens, reference, save_reference, model, config)):
            raise SparkportError("A checkpoint is gated on the CPU, against its original. Pass only --source, --cases.")
        return gate_checkpoint(folder, open_checkpoint(folder), open_checkpoint(source), asked)

    def of_bundle() -> "Validation":
        try:
            bundle = Bundle(folder)
        except SparkportError as error:
            if "is damaged" not in str(error):
                raise
            return damaged_bundle(folder, backend, str(error))
        bundle.require_whole()
        saved = SavedReference(reference, bundle) if reference else None
        opener = source_opener(bundle, model or source, config, weights)
        expected = Expected(bundle, opener, saved, save_reference, trust_remote_code)
        expected.require()
        bundle.check_fits(window_tokens or 0, "A window")
        if text:
            held_out_corpus(text, bundle.vocabulary, bundle.spec.vocab, 0)

        def logits() -> SavedReference:
            return saved or reference_logits(
                bundle, lambda: expected.reference, text or (), windows, window_tokens, cached=not trust_remote_code
            )

        with backend_for(bundle, backend, soc) as running:
            return gate_bundle(bundle, running, backend, expected, logits, asked, windows)

    result = of_checkpoint() if (folder / "config.json").exists() and not (folder / MANIFEST).exists() else of_bundle()
    write_result(out, result)
    show(result, [*_lines(result), f"Wrote {out}"], json)
    if not result.complete:
        raise Exit(1)


def _lines(result: "Validation") -> Iterator[str]:
    yield result.label()
    for check in result.checks:
        yield f"  {'ok' if check.passed else 'FAILED':6}  {check.name:17}  {check.detail}"
    for row in result.cases:
        answer = " ".join(row.final_answer.split())
        yield f"          {row.name}: {row.status.replace('_', ' ')}, {row.output_tokens} tokens, {answer[-60:]!r}"
    yield "Passed." if result.complete else "Not passed."
