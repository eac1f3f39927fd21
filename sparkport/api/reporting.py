"""One page about a bundle."""

from pathlib import Path
from typing import Unpack

from sparkport.api.arguments import File, SourceFlags, path, public, source_of
from sparkport.api.debugging import bisect
from sparkport.api.outputs import guard_outputs
from sparkport.export.genai.package import Package, open_folder
from sparkport.export.genai.record import changed_files
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import write_text
from sparkport.runtime.schema import Record
from sparkport.validate.bisect.findings import Bisection
from sparkport.validate.gate.expected import Expected
from sparkport.validate.gate.verdict import current_validation, read_verdict
from sparkport.validate.packages import described
from sparkport.validate.report.headline import headline, not_checked
from sparkport.validate.report.page import render
from sparkport.validate.report.samples import sample_text
from sparkport.validate.result import read_result
from sparkport.validate.source import source_for


class Report(Record):
    report: Path
    verdict: str
    reason: str
    advice: str


@public
def report(
    bundle: File,
    *,
    out: File = "report.html",
    bisection: File | None = None,
    prompt: str | None = None,
    backend: str = "cpu",
    soc: str | None = None,
    **source: Unpack[SourceFlags],
) -> Report:
    """Write one HTML page: the gate's verdict, the error of every layer and stage, generated text and sizes."""
    opened, out = open_folder(bundle), path(out)
    guard_outputs(out, inputs=[bundle, source, bisection])
    if prompt is not None:
        opened.require_whole()
        opened.require_tokenizer()
    verdict = read_verdict(opened.folder, opened.sha256)
    current = current_validation(opened.folder, opened.sha256)
    found = read_result(Bisection, path(bisection), "Write it with `sparkport bisect --out`.") if bisection else None
    if found and found.bundle_sha256 != opened.sha256:
        raise SparkportError(f"{bisection} is of another bundle, or of this one before it changed. Run bisect again.")

    damage, cases = changed_files(opened.folder, opened.manifest), current.cases if current else []
    if not damage:
        expected = Expected(opened, source_for(described(opened), source_of(source)))
        if isinstance(opened, Package):
            if prompt is not None or (opened.record.client_contexts and (not opened.record.soc or backend != "cpu")):
                with opened.load(backend, soc) as model:
                    cases = [*sample_text(opened, expected, prompt, model), *cases]
        elif prompt is not None or not (current or found):
            cases = [*sample_text(opened, expected, prompt), *cases]
        if not isinstance(opened, Package) and (current is None or current.evaluation):  # else it should not run
            found = found or bisect(bundle, backend=backend, soc=soc, narrow=False, **source)
    else:
        current, cases = None, []
    said = headline(opened, verdict, current, damage[0] if damage else None, found)
    write_text(out, render(opened, said, not_checked(verdict, current), current, found, cases))
    return Report(report=out, verdict=said.word, reason=said.reason, advice=said.advice)
