"""A comparison as words and figures, the same for the terminal and the page."""

from collections.abc import Callable, Sequence

from jinja2.filters import do_filesizeformat

from sparkport.validate.compare.paired import CONFIDENCE
from sparkport.validate.compare.table import Row


def columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    """Return the table's cells by heading, without the columns that no row fills."""
    cells: dict[str, Callable[[Row], object]] = {
        "on": lambda row: several_places(rows) and place(row),
        "KL (nats)": lambda row: row.scored and f"{kl_text(row.kl)} ± {kl_text(row.kl_stderr, row.kl)}",
        "KL difference": _difference,
        "result": _standing,
        "top-1 agreement": lambda row: row.scored and f"{row.top1:.1%}",
        "size": lambda row: row.bytes and do_filesizeformat(row.bytes, binary=True),
        "decode cycles/token": lambda row: row.decode_cycles and f"{row.decode_cycles:,}",
        "draft cycles/pass": lambda row: row.draft_cycles and f"{row.draft_cycles:,}",
        "prefill cycles/token": lambda row: row.prefill_cycles and f"{row.prefill_cycles:,}",
        "decode tokens/s": lambda row: row.decode_tokens_per_second and f"{row.decode_tokens_per_second:,.1f}",
        "prefill tokens/s": lambda row: row.prefill_tokens_per_second and f"{row.prefill_tokens_per_second:,.0f}",
        "beaten by row": lambda row: ", ".join(map(str, row.beaten_by)),
    }
    filled = {heading: [str(cell(row) or "") for row in rows] for heading, cell in cells.items()}
    return {heading: column for heading, column in filled.items() if any(column)}


def place(row: Row) -> str:
    aside = ", ".join(remark for remark in (row.where, row.soc) if remark and remark != row.backend)
    return f"{row.backend} ({aside})" if aside else row.backend


def several_places(rows: Sequence[Row]) -> bool:
    return len({row.backend for row in rows}) > 1 or len({place(row) for row in rows if row.scored}) > 1


def kl_text(value: float | None, beside: float | None = None, sign: str = "") -> str:
    """Format a KL with as many decimals as the figure `beside` it needs."""
    size = abs(value or 0) if beside is None else abs(beside)
    return f"{value:{sign}.{4 if size >= 0.01 else 5 if size >= 0.001 else 6}f}"


def subject(rows: Sequence[Row]) -> str:
    scored = [row for row in rows if row.scored]
    models = ", ".join(dict.fromkeys(str(row.model) for row in scored))
    texts = dict.fromkeys(f"{row.tokens:,} tokens in {len(row.window_kl)} windows ({row.text})" for row in scored)
    where = "" if several_places(rows) else f" on {place(scored[0])}"
    return f"{models}{where} against fp32: {'; '.join(texts)}"


def conclusions(rows: Sequence[Row]) -> list[str]:
    """Name the rows that no other beats, for each back end that has a choice."""
    backends, lines = dict.fromkeys(row.backend for row in rows), []
    for backend in backends:
        scored = [row for row in rows if row.backend == backend and row.scored]
        if len(scored) > 1:
            best = "; ".join(f"row {row.number} ({row.label})" for row in scored if row.unbeaten)
            lines.append(f"Best trade-off{f' on {backend}' * (len(backends) > 1)}: {best}.")
    return lines


def legend(rows: Sequence[Row]) -> list[str]:
    lines = ["KL is the mean divergence from the fp32 model ± its standard error over windows. Lower is better."]
    if any(row.difference for row in rows):
        lines.append(
            "A difference is taken window by window, ± its standard error. "
            f"It is worse or better if its {CONFIDENCE:.0%} interval leaves out 0."
        )
    if any(row.decode_cycles for row in rows):
        lines.append("Cycles are the NPU's. They are estimated by QNN, not measured on a device.")
    if any(row.decode_tokens_per_second for row in rows):
        lines.append("Tokens a second were measured on the row's device.")
    return lines


def _difference(row: Row) -> str | None:
    if (difference := row.difference) is None:
        return None
    return f"{kl_text(difference.kl, row.kl, '+')} ± {kl_text(difference.stderr, row.kl)}"


def _standing(row: Row) -> str | None:
    if (difference := row.difference) is None:
        return None
    return (
        f"{'worse than' if difference.worse else 'better than' if difference.better else 'level with'} row "
        f"{row.against}"
    )
