"""Curves from dates and formulas, and their pictures."""

import datetime
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jboot

DAYS = np.arange(200.0)
DATES = pd.date_range("2020-01-01", periods=200)
Y = np.sin(DAYS / 30) + 0.2 * np.random.default_rng(0).normal(size=200)
FRAME = pd.DataFrame({"day": DAYS + 1, "date": DATES, "y": Y, "site": list("abcdefghij") * 20})
DAY = np.timedelta64(1, "D")


@pytest.mark.parametrize(
    "x",
    [
        DATES,
        FRAME[["date"]],
        DATES.tz_localize("UTC").to_series(),
        list(DATES.date),
        DATES - DATES[0],
    ],
    ids=["index", "frame", "zoned", "list", "spans"],
)
def test_times_go_in_and_come_out(x):
    fit, plain = jboot.kernel_regression(x, Y), jboot.kernel_regression(DAYS, Y)
    np.testing.assert_allclose(fit.predict(fit.x), plain.fitted, atol=1e-4)
    np.testing.assert_allclose(fit.bandwidth_at(fit.x) / DAY, plain.bandwidth_at(DAYS), 1e-3)
    np.testing.assert_allclose(fit.selection.grid / DAY, plain.selection.grid, 1e-3)
    assert (np.diff(fit.x) == DAY).all() and "median h (days)" in repr(fit.summary())


@pytest.mark.parametrize(
    "span",
    [14 * DAY, pd.Timedelta("14D"), datetime.timedelta(weeks=2), 14 * 86_400, lambda _: 14 * DAY],
)
def test_a_bandwidth_may_be_a_time_span(span):
    expected = jboot.kernel_regression(DAYS, Y, 14).predict(DAYS[:9])
    np.testing.assert_allclose(
        jboot.kernel_regression(DATES, Y, span).predict(DATES[:9]), expected, atol=1e-4
    )


def test_a_small_number_is_not_taken_for_seconds():
    with pytest.raises(ValueError, match="pass a time span"):
        jboot.kernel_regression(DATES, Y, 14)


def test_formulas():
    expected, new = jboot.kernel_regression(np.log(DAYS + 1), Y).fitted[:5], FRAME[:5]
    fit = pickle.loads(pickle.dumps(jboot.formula.kernel_regression("y ~ np.log(day)", FRAME)))
    for at in (new, new["day"], {"day": [1, 2, 3, 4, 5]}, fit.x[:5]):
        np.testing.assert_allclose(fit.predict(at), expected, atol=1e-5)
    gappy = FRAME.assign(date=FRAME["date"].where(DAYS != 50))
    dated = jboot.formula.kernel_regression("y ~ date", gappy, nan_policy="omit")
    expected = jboot.kernel_regression(DAYS[DAYS != 50], Y[DAYS != 50]).fitted[:5]
    for at in (new, DATES[:5], {"date": DATES[:5]}):
        np.testing.assert_allclose(dated.predict(at), expected, atol=1e-4)
    for formula in ("y ~ day + site", "y ~ day:np.log(day)"):
        with pytest.raises(ValueError, match="no factor or interaction"):
            jboot.formula.kernel_regression(formula, FRAME)


@pytest.mark.slow
def test_a_formula_names_its_clusters_and_weights():
    gappy = FRAME.assign(y=FRAME["y"].where(DAYS > 2))
    options = {"scheme": jboot.schemes.Cluster("site"), "weights": "day", "nan_policy": "omit"}
    fit = jboot.formula.kernel_regression("y ~ day", gappy, **options)
    scheme = jboot.schemes.Cluster(np.arange(3, 200) % 10)
    plain = jboot.kernel_regression(DAYS[3:] + 1, Y[3:], weights=DAYS[3:] + 1, scheme=scheme)
    np.testing.assert_allclose(fit.band(0, DAYS[9::20]), plain.band(0, DAYS[9::20]), atol=1e-4)


@pytest.mark.slow
def test_groups_slopes_and_differences_are_drawn_on_a_date_axis():
    first, second = (jboot.kernel_regression(DATES, sign * Y) for sign in (1, -1))
    ax = jboot.plot.curve(second, ax=jboot.plot.curve(first, label="_a$"), label="b")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["\u200b_a\\$", "b"]
    assert ax.lines[0].get_color() != ax.lines[1].get_color()
    for drawn, derivative in ((first, 1), (first.difference(second), 0)):
        line = jboot.plot.curve(drawn, derivative=derivative, color="red").lines[0]
        assert line.get_xdata().dtype.kind == "M" and line.get_color() == "red"
        np.testing.assert_allclose(line.get_ydata(), drawn.predict(line.get_xdata(), derivative))
    for draw in (jboot.plot.bandwidth, jboot.plot.criterion):
        assert draw(first).get_ylabel() == "bandwidth (days)"
    plt.close("all")
