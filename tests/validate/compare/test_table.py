"""The arithmetic of a comparison, on made-up rows."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ttest_rel

from sparkport.validate.compare.page import plot, render
from sparkport.validate.compare.paired import paired
from sparkport.validate.compare.table import Row, compared

HARDNESS = np.array([1, 5, 2, 9, 3, 7, 4, 6]) / 5
NOISE = np.array([1, -1, 1, -1, -1, 1, -1, 1]) / 100


def row(kl, decode=1000, noise=0, **fields):
    windows = kl * (HARDNESS + noise * NOISE)
    figures = {"kl": windows.mean(), "kl_stderr": windows.std(ddof=1) / 8**0.5, "window_kl": windows.tolist()}
    usual = {"label": "b", "bundle": "b", "backend": "cpu", "context": 64, "bytes": 1, "tokens": 8, "top1": 1}
    return Row(**usual | figures | {"decode_cycles": decode, "prefill_cycles": 100} | fields)


def ranked(*rows):
    return compared(rows, Path("page.html")).rows


@pytest.mark.parametrize("seed", range(20))
def test_a_paired_difference_is_scipys(seed):
    random = np.random.default_rng(seed)
    one, other = random.normal(size=(2, 2 + seed)) + np.array([[0.6], [0]])
    found, theirs = paired(one, other), ttest_rel(one, other)
    assert (found.kl - found.margin, found.kl + found.margin) == pytest.approx(tuple(theirs.confidence_interval()))
    assert found.kl / found.stderr == pytest.approx(theirs.statistic) and found.beyond_error == (theirs.pvalue < 0.05)


def test_pairing_resolves_what_the_error_bars_hide():
    first, second = ranked(row(0.010), row(0.0105, noise=1))
    assert second.kl - first.kl < first.kl_stderr / 2
    assert second.difference.worse and second.against == 1 and first.difference is None


@pytest.mark.parametrize(
    ("other", "beaten_by"),
    [
        (row(0.02), [(), (1,)]),
        (row(0.02, 500), [(), ()]),
        (row(0.01, 500, noise=1), [(2,), ()]),
        (row(0.01, 995), [(), ()]),
        (row(0.01), [(), ()]),
        (row(0.02, prefill_cycles=50), [(), ()]),
        (row(0.01, prefill_cycles=None), [(), (1,)]),
        (row(0.02, 2000, context=128), [(), ()]),
        (row(0.02, 2000, backend="qnn"), [(), ()]),
        (row(0.02, 2000, source_sha256="another"), [(), ()]),
        (row(0.02, 2000, tokens_sha256="others"), [(), ()]),
        (row(0.01, None, bytes=2), [(), (1,)]),
    ],
)
def test_which_row_beats_which(other, beaten_by):
    assert [found.beaten_by for found in ranked(row(0.01), other)] == beaten_by


def test_a_row_is_set_against_the_first_on_its_back_end():
    rows = [row(0.01, bundle=bundle, backend=backend) for bundle in "ab" for backend in ("cpu", "qnn")]
    assert [found.against for found in ranked(*rows)] == [None, 1, 1, 2]


def test_a_failed_row_is_no_baseline_and_no_winner():
    rows = [Row(label="a", bundle="a", backend="cpu", error="No."), row(np.nan, 1, error="NaN"), row(0.01), row(0.02)]
    result = compared(rows, Path("page.html"))
    assert [(found.against, found.unbeaten) for found in result.rows] == [
        *[(None, False)] * 2,
        (None, True),
        (3, False),
    ]
    assert result.failure == "rows 1, 2 of 4" and "nan" not in render(result).replace("NaN", "")


ROWS = st.builds(row, st.sampled_from([0, -1e-12, 1e-4, 0.01, 0.0101, 9]), st.integers(1, 10**9), st.integers(-9, 9))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(ROWS, min_size=1, max_size=6))
def test_some_row_is_unbeaten_and_all_lie_in_order_inside_the_plot(rows):
    rows = ranked(*rows)
    drawn, _ = plot(rows)
    assert any(found.unbeaten for found in rows) and len(drawn.x_ticks) >= 2 and len(drawn.y_ticks) >= 2
    places = {}
    for point in drawn.points:
        top, y, bottom = (drawn.y(point.y + side * point.error) for side in (1, 0, -1))
        assert 0 < drawn.x(point.x) < 100 and 0 < top <= y <= bottom < 100
        places[point.number] = drawn.x(point.x), y
    for one in rows:
        x, y = places[one.number]
        assert all(x <= places[other.number][0] for other in rows if one.decode_cycles < other.decode_cycles)
        assert all(y >= places[other.number][1] for other in rows if one.kl < other.kl)
    assert sorted(point.number for crowd in drawn.crowds() for point in crowd) == [found.number for found in rows]


def test_the_page_fetches_nothing_and_names_stay_text():
    hostile = '<script src="x">'
    failed = Row(label=hostile, bundle="a", backend=hostile, error=hostile)
    rows = [row(0.01, label=hostile, model=hostile, text=hostile), row(0.02), failed]
    page = render(compared(rows, Path("page.html")))
    assert "<script" not in page and "&lt;script" in page and "http" not in page.replace("http-equiv", "")
    assert page.count("<circle") == 2
