"""Fill the page's template. Everything is escaped: a model's output and a file's name are only ever text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.npu.estimate import read_estimate
from sparkport.validate.bisect.findings import Bisection
from sparkport.validate.gate.record import CaseRow, Validation
from sparkport.validate.report import charts, sizes

_MARKED = 12


@dataclass(frozen=True)
class Verdict:
    word: str
    tone: str
    reason: str


def verdict(bundle: Bundle, validation: Validation | None, damage: str | None, bisection: Bisection | None) -> Verdict:
    if damage:
        return Verdict("Damaged", "bad", damage)
    if bisection and bisection.fault:
        return Verdict("Failed", "bad", f"The first bad stage is {bisection.fault.stage}.")
    if validation is None:
        return Verdict("Not gated", "open", "Run sparkport gate on this bundle for a verdict.")
    if validation.bundle_sha256 != bundle.sha256:
        return Verdict("Not gated", "open", "The bundle has changed since it was gated. Run sparkport gate again.")
    if validation.complete:
        return Verdict("Passed", "good", f"All {len(validation.checks)} checks of the release gate passed.")
    failed = ", ".join(check.name.replace("_", " ") for check in validation.checks if not check.passed)
    return Verdict("Failed", "bad", f"The release gate failed on: {failed}.")


def render(
    bundle: Bundle, said: Verdict, validation: Validation | None, bisection: Bisection | None, cases: Sequence[CaseRow]
) -> str:
    """`validation` and `bisection` are of the bundle as it is."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters |= {"decibels": charts.decibels, "shade": charts.shade, "parted": _parted, "count": "{:,}".format}
    return pages.get_template("page.html").render(
        bundle=bundle,
        verdict=said,
        validation=validation,
        bisection=bisection,
        cases=cases,
        depth=bisection and charts.depth_chart(bisection),
        heat=bisection and charts.heat_map(bisection),
        shades=charts.SHADES,
        disk=sizes.disk_sizes(bundle),
        cache=sizes.cache_sizes(bundle),
        cache_bits=sizes.cache_bits(bundle),
        estimate=read_estimate(bundle),
    )


def _parted(text: str, other: str) -> tuple[str, str, str]:
    """What `text` shares with `other`, the word at which they part, and the rest."""
    at = next((i for i, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), min(len(text), len(other)))
    end = text.find(" ", at + 1, at + _MARKED)
    end = at + _MARKED if end < 0 else end
    return text[:at], text[at:end], text[end:]
