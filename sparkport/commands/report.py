from pathlib import Path
from typing import Annotated

from typer import Option

from sparkport import options as o


def report(
    bundle: o.BundleFolder,
    out: Annotated[Path, Option(help="The HTML file.", callback=o.home)] = Path("report.html"),
    bisection: Annotated[
        Path | None, Option(help="A file from `bisect --out`. Without it, bisect runs now.", callback=o.home)
    ] = None,
    prompt: Annotated[str | None, Option(help="Also show the answer to this, generated on the CPU.")] = None,
    backend: o.Backend = "cpu",
    soc: o.Soc = None,
    model: o.Model = None,
    config: o.Config = None,
    weights: o.WeightsFolder = None,
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """Write one HTML page: the gate's verdict, the error of every layer and stage, generated text and sizes."""
    from runtime.bundle import Bundle
    from runtime.errors import SparkportError
    from runtime.files import check_writable, write_text
    from sparkport.output import show
    from sparkport.rungs import run_bisection, source_opener
    from validate.bisect.findings import Bisection
    from validate.gate.contents import check_files
    from validate.gate.expected import Expected
    from validate.gate.record import VALIDATION, Validation
    from validate.report.page import render, verdict
    from validate.report.samples import sample_text
    from validate.stored import read_result

    opened = Bundle(bundle)
    check_writable(out)
    if out.resolve() in {opened.folder / name for name in (*opened.manifest.files, "manifest.json", VALIDATION)}:
        raise SparkportError(f"{out} is a file of the bundle. Choose another --out.")
    if prompt is not None:
        opened.require_whole()
        opened.require_vocabulary()
    gated = opened.folder / VALIDATION
    validation = read_result(Validation, gated, "Run `sparkport gate` again.") if gated.exists() else None
    current = validation if validation and validation.bundle_sha256 == opened.sha256 else None
    found = read_result(Bisection, bisection, "Write it with `sparkport bisect --out`.") if bisection else None
    if found and found.bundle_sha256 != opened.sha256:
        raise SparkportError(f"{bisection} is of another bundle, or of this one before it changed. Run bisect again.")

    files, cases = check_files(opened), current.cases if current else []
    if files.passed:
        source = source_opener(opened, model, config, weights)
        if prompt is not None or not (cases or found):
            cases = [
                *sample_text(opened, Expected(opened, source, trust_remote_code=trust_remote_code), prompt),
                *cases,
            ]
        found = found or run_bisection(
            opened, source, backend, soc=soc, narrow=False, trust_remote_code=trust_remote_code
        )
    said = verdict(opened, validation, None if files.passed else files.detail, found)
    write_text(out, render(opened, said, current, found, cases))
    show(
        {"report": out, "verdict": said.word, "reason": said.reason},
        [f"{said.word}. {said.reason}", f"Wrote {out}"],
        json,
    )
