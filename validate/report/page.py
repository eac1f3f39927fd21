"""Fill the page's template. Everything is escaped: a model's output and a file's name are only ever text."""

from collections.abc import Sequence
from pathlib import Path

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.npu.estimate import read_estimate
from sparkport.validate.bisect.findings import Bisection
from sparkport.validate.charts import templates
from sparkport.validate.gate.limits import limits_for
from sparkport.validate.gate.record import CaseRow, Validation
from sparkport.validate.report import charts, sizes
from sparkport.validate.report.headline import Headline
from sparkport.validate.result import counted

_MARKED = 12


def render(
    bundle: Bundle,
    said: Headline,
    not_checked: Sequence[str],
    validation: Validation | None,
    bisection: Bisection | None,
    cases: Sequence[CaseRow],
) -> str:
    """Return the page. `validation` and `bisection` must be of the bundle as it is now."""
    pages = templates(Path(__file__).parent)
    pages.filters |= {"decibels": charts.decibels, "shade": charts.shade, "parted": _parted}
    pages.filters |= {"count": "{:,}".format, "counted": counted}
    limits = (validation and validation.limits) or limits_for(bundle.settings.recipe, bundle.manifest.format_version)
    return pages.get_template("page.html").render(
        bundle=bundle,
        headline=said,
        not_checked=not_checked,
        validation=validation,
        limits=limits,
        bisection=bisection,
        cases=cases,
        positions=validation and charts.position_chart(validation, limits.max_kl),
        depth=bisection and charts.depth_chart(bisection),
        heat=bisection and charts.heat_map(bisection),
        margins=charts.MARGINS,
        disk=sizes.disk_sizes(bundle),
        cache=sizes.cache_sizes(bundle),
        cache_bits=sizes.cache_bits(bundle),
        estimate=read_estimate(bundle),
    )


def _parted(text: str, other: str) -> tuple[str, str, str]:
    """Split `text` into what it shares with `other`, the word at which they differ, and the rest."""
    at = next((i for i, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), min(len(text), len(other)))
    end = text.find(" ", at + 1, at + _MARKED)
    end = at + _MARKED if end < 0 else end
    return text[:at], text[at:end], text[end:]
