"""What the regression plots show."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.text import Text
from scipy import stats

import jboot
import jboot.formula
from jboot import plot

NOISE = np.random.default_rng(0).normal(size=(60, 4))
X, ROW = NOISE[:, :2], np.arange(60)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("draw", [plot.qq, plot.residuals])
def test_labels_of_coinciding_outliers_are_apart(draw):
    far = ROW >= 52
    ax = draw(jboot.lws(0, X * ~far[:, None], np.where(far, 30, X[:, 0] + NOISE[:, 2])))
    ax.figure.canvas.draw()
    assert sorted(int(text.get_text()) for text in ax.texts) == ROW[far].tolist()
    boxes = [Text.get_window_extent(text) for text in ax.texts]  # without their lines
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_residuals_are_drawn_in_their_own_deviations():
    deviations = np.exp(NOISE[:, 3])
    fit = jboot.lws(0, X, deviations * NOISE[:, 2], variances=deviations**2)
    scores = fit.residuals / deviations / fit.scale
    quantiles = stats.norm.ppf((stats.rankdata(scores) - 0.5) / 60)
    np.testing.assert_allclose(plot.qq(fit).collections[0].get_offsets(), np.c_[quantiles, scores])


@pytest.mark.slow
def test_the_path_is_drawn_in_comparable_units():
    x, rare = X[:, 0], ROW % 10 == 0
    y = x + 2 * rare + NOISE[:, 2]
    level, slope, step = np.linalg.lstsq(np.c_[np.ones(60), x, rare], y, rcond=None)[0]
    (x_low, x_median, x_high), (low, median, high) = np.sort([x, y])[:, [15, 30, 45]]
    expected = [level + slope * x_median - median, slope * (x_high - x_low), step]
    data = {"y": 1e4 * y - 7, "x": 1e-6 * x + 1, "_$g$": rare.astype(int)}
    ax = plot.path(jboot.formula.trimming_path(0, "y ~ x + `_$g$`", data))
    drawn = [line.get_ydata()[-1] for line in ax.lines]
    np.testing.assert_allclose(drawn, np.divide(expected, high - low), 1e-6)
    assert "standardised" in ax.get_ylabel()
    assert ax.get_legend().get_texts()[2].get_text() == "\u200b_\\$g\\$"
