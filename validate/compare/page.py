"""One self-contained page about a comparison. Everything is escaped: a name or an error is only ever text."""

from pathlib import Path

import jinja2

from sparkport.validate.compare import cells
from sparkport.validate.compare.plot import plot
from sparkport.validate.compare.table import LEAST_SAVING, Comparison


def render(comparison: Comparison) -> str:
    loader, rows = jinja2.FileSystemLoader(Path(__file__).parent), comparison.rows
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return pages.get_template("page.html").render(
        rows=rows,
        notes=comparison.notes,
        cells=cells,
        plot=plot(rows),
        backends=list(dict.fromkeys(row.backend for row in rows)),
        least_saving=f"{LEAST_SAVING:.0%}",
    )
