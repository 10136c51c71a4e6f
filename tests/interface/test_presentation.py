import pickle
import re

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jboot
from jboot import plot
from jboot.sklearn import KernelRegressor, LTSRegressor, LWSRegressor

NAMES = ["<b>&", "$\\nope{$"]


@pytest.fixture(scope="module")
def frame(mixture):
    X, y = mixture()
    return pd.DataFrame(X, columns=NAMES), pd.Series(y, name="_y")


def test_names_survive_and_stay_text(frame):
    fit = jax.jit(lambda fit: fit)(jboot.lws(0, *frame).reweighted())
    summary = pickle.loads(pickle.dumps(fit)).summary()
    table = summary.to_frame()
    assert list(table.index) == ["intercept", *NAMES]
    # After jit the fit holds float32 arrays, and so does its interval.
    np.testing.assert_allclose(table[["low", "high"]].T, fit.bootstrap(0).interval(), rtol=1e-5)
    assert "&lt;b&gt;&amp;" in summary._repr_html_() and NAMES[0] not in summary._repr_html_()
    for fact in ("scale", "outliers", "1000 (Wild), 0 failed", "status: ok", NAMES[1]):
        assert fact in str(summary)
    assert len(repr(fit)) < 120


@pytest.mark.parametrize(("count", "shown"), [(1000, "<0.002"), (1999, "<0.001"), (150, "<0.014")])
def test_a_p_value_at_its_floor_is_printed_as_a_bound(count, shown):
    errors = np.linspace(-1, 1, count)[:, None]
    estimate = np.array([5.0, 0.5, 5.0])
    replicates = estimate + errors
    replicates[99:, 2] = np.nan  # fewer replicates resolve less
    fields = {
        "input_status": np.int32(0),
        "source": None,
        "scheme": "pairs",
        "default_method": "percentile",
    }
    boot = jboot.BootstrapResult(estimate, replicates, **fields, names=("far", "near", "rare"))
    summary = boot.summary()
    assert [line.split()[5] for line in str(summary).splitlines()[2:5]] == [shown, "0.5", "<0.02"]
    assert f"<td>&lt;{shown[1:]}</td>" in summary._repr_html_()
    column = summary.to_frame()["p-value"]
    assert shown in column.to_csv() and shown in str(summary.to_frame().round(1))
    assert (column < 0.05).tolist() == [True, False, True]
    np.testing.assert_allclose(column.astype(float), [float(shown[1:]), 0.5, 0.02])
    assert "<" not in str(boot.summary(method="normal"))


def test_compare_aligns_hides_and_escapes(frame):
    X, y = frame
    data = {"y": y, "x": X[NAMES[0]], "g": np.arange(60) % 3}
    fits = {"<i>50%": jboot.ols(X, y), "b": jboot.formula.ols("y ~ x + C(g)", data)}
    table = jboot.compare(fits, hide="g", n_resamples=99)
    assert list(table.to_frame().index) == ["intercept", *NAMES, "x"]
    errors = table.to_frame()["b", "std. error"]
    assert errors["x"] == fits["b"].bootstrap(0, 99).standard_error[1] and np.isnan(
        errors[NAMES[0]]
    )
    assert f"({errors['x']:.3g})" in str(table) and "not shown: g" in str(table)
    assert "<i>" not in table._repr_html_() and NAMES[0] not in table._repr_html_()
    latex = table.to_latex()
    assert r"\textless{}i\textgreater{}50\%" in latex and not re.search(r"(?<!\\)[$%_]", latex)
    assert {len(re.findall(r"(?<!\\)&", line)) for line in latex.splitlines()} == {0, 2}
    with pytest.raises(ValueError, match="hide names 'z'"):
        jboot.compare(fits, hide=["z"])
    with pytest.raises(ValueError, match="dict from labels"):
        jboot.compare(list(fits.values()))


def test_predict_matches_columns_by_name(frame):
    X, y = frame
    fit = jboot.lws(0, X, y)
    for new in (
        X[NAMES[::-1]].assign(other="text"),
        pl.DataFrame({name: X[name].to_numpy() for name in NAMES[::-1]}),
    ):
        np.testing.assert_allclose(fit.predict(new), fit.fitted)


@pytest.mark.slow
def test_every_result_prints_summarises_and_pickles(frame):
    X, y = frame
    boot = jboot.bootstrap(0, jboot.stats.mean, X)
    for result in (
        boot,
        boot.second_mode(),
        jboot.kernel_regression(X[NAMES[0]], y),
        jboot.trimming_path(0, X, y),
        jboot.coverage([0, 0], [1, 2], 1.5),
    ):
        copy = pickle.loads(pickle.dumps(result))
        assert repr(copy) == repr(result) and "status='ok'" in repr(copy)
        assert copy.summary().to_frame().equals(result.summary().to_frame())


@pytest.mark.slow
def test_plots_draw_on_the_given_axes_with_names_as_text(frame):
    X, y = frame
    fit, curve = jboot.lws(0, X, y).reweighted(), jboot.kernel_regression(X[NAMES[1]], y)
    calls = [
        (plot.histogram, fit.bootstrap(0), NAMES[1]),
        (plot.outlier_map, fit),
        (plot.residuals, fit),
        (plot.qq, fit),
        (plot.path, jboot.trimming_path(0, X, y)),
        (plot.curve, curve),
        (plot.bandwidth, curve),
        (plot.criterion, curve),
        (plot.coverage, {NAMES[1]: jboot.coverage([0, 0], [1, 2], 1.5)}),
    ]
    figure, axes = plt.subplots(3, 3)
    for (function, *arguments), ax in zip(calls, axes.flat, strict=True):
        assert function(*arguments, ax=ax) is ax and ax.has_data()
    figure.canvas.draw()  # would raise if a name were read as mathematics
    plt.close(figure)


def test_formula_with_a_categorical_term(mixture):
    X, y = mixture(60, 2)
    data = pd.DataFrame({"y": y, "x": X[:, 0], "g": list("abc") * 20})
    fit = jboot.formula.lts(0, "y ~ x + g", data)
    assert fit.names == ("intercept", "x", "g[T.b]", "g[T.c]")
    np.testing.assert_allclose(
        fit.coef, jboot.lts(0, np.c_[X, data.g == "b", data.g == "c"], y).coef
    )
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).predict(data[2:3]), fit.fitted[2:3])
    with pytest.raises(ValueError, match="level"):
        fit.predict(data.assign(g="d"))
    with pytest.raises(ValueError, match="row 4"):
        jboot.formula.lts(0, "y ~ x + g", data.assign(x=data.x.mask(data.index == 4)))


@pytest.mark.slow
def test_grid_search_over_a_pipeline(mixture):
    X, y = mixture(90, 3, 0)
    y[::6] += 50
    pipeline = make_pipeline(StandardScaler(), LWSRegressor(a=0))
    search = GridSearchCV(
        pipeline, {"lwsregressor__t": [0.7, 1.0]}, cv=3, scoring="neg_median_absolute_error"
    )
    assert search.fit(X, y).best_params_ == {"lwsregressor__t": 0.7}


@pytest.mark.slow
@parametrize_with_checks([LWSRegressor(), LTSRegressor(), KernelRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
