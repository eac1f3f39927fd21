"""One self-contained page about a comparison."""

from collections.abc import Sequence
from pathlib import Path

from sparkport.validate.charts import Chart, Point, templates
from sparkport.validate.compare import cells
from sparkport.validate.compare.table import LEAST_SAVING, Comparison, Row


def render(comparison: Comparison) -> str:
    page, (chart, cost) = templates(Path(__file__).parent).get_template("page.html"), plot(comparison.rows)
    return page.render(**dict(comparison), cells=cells, chart=chart, cost=cost, least_saving=f"{LEAST_SAVING:.0%}")


def plot(rows: Sequence[Row]) -> tuple[Chart, str]:
    """Chart KL against decode cycles, or against size where no row has them, and name that cost."""
    scored, series = [row for row in rows if row.scored], dict[str, list[Point]]()
    costed = [row for row in scored if row.decode_cycles]
    for row in sorted(costed or scored, key=lambda row: row.unbeaten):  # those that matter are drawn on top
        x, title = (row.decode_cycles or 0) / 1e6 or (row.bytes or 0) / 2**20, f"{row.number}: {row.label}"
        point = Point(x, row.kl or 0, title, row.kl_stderr or 0, row.number, hollow=not row.unbeaten)
        series.setdefault(cells.place(row), []).append(point)
    return Chart(series), "million cycles a decoded token, estimated" if costed else "MiB on disk"
