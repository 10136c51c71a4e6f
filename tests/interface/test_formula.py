"""Formulas against designs built by hand. Every fit has 4 coefficients, so they share a program."""

import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.interpolate import BSpline

import jboot
from jboot.formula import lts
from jboot.schemes import Cluster

NOISE = np.random.default_rng(3).normal(size=(3, 60))
X, Z, G = NOISE[0], np.exp(NOISE[1]), np.array([1, 2, 3] * 20)
Y = 1 + X + 3 * (G == 2) + 0.1 * NOISE[2]
TEXT = np.array(list("abc"))[G - 1]
ROW = np.arange(60)
POWER = 2


def raise_to_power(values):
    return np.abs(values) ** POWER * math.pi


@pytest.fixture
def data():
    return pd.DataFrame({"y": Y, "x": X, "z": Z, "g": G, "t": TEXT}, index=(ROW[::-1] // 2))


def create_dummies(g=G):
    return np.c_[g == 2, g == 3]


def assert_fit_matches(fit, create_design, rows=ROW, y=Y, **options):
    """Check `fit` against the fit of `design` to these rows, and return that."""
    truth = jboot.lts(0, create_design[rows].astype(float), y[rows], **options)
    np.testing.assert_allclose(fit.coef, truth.coef, rtol=1e-4, atol=1e-6)
    return truth


def assert_close(values, expected):
    np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("term", ["g", "C(g)", "x:g"])
def test_levels_are_matched_by_value(data, term):
    fit = lts(0, f"y ~ x + {term}", data if term == "C(g)" else data.astype({"g": "category"}))

    def create_design(x, g):
        return np.c_[x, create_dummies(g) * (x[:, None] if term == "x:g" else 1)]

    x, g = np.array([0.5, 1, 2]), np.array([3, 2, 3])
    truth = assert_fit_matches(fit, create_design(X, G))
    for same in (
        g,
        g.astype(float),
        g.astype(object),
        pd.array(g, "Int8"),
        pd.Categorical(g),
        pd.Categorical(g, [7, 3, 2, 1], ordered=True),
    ):
        assert_close(
            fit.predict(pd.DataFrame({"x": x, "g": same})), truth.predict(create_design(x, g))
        )
    assert_close(fit.predict({"x": x, "g": 2}), truth.predict(create_design(x, np.full(3, 2))))
    assert_close(fit.predict({"x": 1, "g": 2}), truth.predict([[1, 1, 0]]))
    for unknown in (4, 1.5, "1", True):
        with pytest.raises(ValueError, match="'g' holds a level"):
            fit.predict({"x": x, "g": unknown})
    with pytest.raises(ValueError, match="'g' holds a missing"):
        fit.predict({"x": x, "g": [1, None, 2]})
    with pytest.raises(ValueError, match="lacks.*'g'"):
        fit.predict({"x": x})


def test_numbers_and_booleans_keep_their_fitted_dtype(data):
    fit = lts(0, "y ~ x + g + flag", data.assign(flag=Z > 1))
    expected = assert_fit_matches(fit, np.c_[X, G, Z > 1]).predict([[0, 3, 1], [1, 1, 0]])
    new = {"x": [0, 1], "g": [3, 1], "flag": [True, False]}
    for change in ({"g": pd.Categorical([3, 1])}, {"x": [False, True]}, {"flag": [1.0, 0.0]}):
        assert_close(fit.predict(new | change), expected)
    for name, values in (("g", ["3", "1"]), ("flag", [2, 0]), ("flag", ["False", "True"])):
        with pytest.raises(ValueError, match=f"'{name}' was fitted as"):
            fit.predict(new | {name: values})


def test_integers_do_not_overflow(data):
    small, large = (40 * G).astype(np.int8), ROW * 10**6
    fit = lts(0, "y ~ x + I(s * s) + I(big**3)", data.assign(s=small, big=large))
    assert_fit_matches(fit, np.c_[X, small.astype(float) ** 2, large.astype(float) ** 3])


GAPS = {
    "y": Y,
    "x": [None if row == 4 else float(x) for row, x in enumerate(X)],
    "t": [None if row == 7 else str(t) for row, t in enumerate(TEXT)],
}
FRAMES = {
    "dict": GAPS,
    "pandas": pd.DataFrame(GAPS),
    "object": pd.DataFrame(GAPS, dtype=object),
    "nullable": pd.DataFrame(GAPS).convert_dtypes(),
    "unused": pd.DataFrame(GAPS).astype({"t": pd.CategoricalDtype(list("_abzc"))}),
    "arrow": pa.table(GAPS),
    "polars": pl.DataFrame(GAPS),
    "polars categorical": pl.DataFrame(GAPS).cast({"t": pl.Categorical}),
    "polars enum": pl.DataFrame(GAPS).cast({"t": pl.Enum(list("_abzc"))}),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_every_kind_of_frame_fits_and_predicts(kind):
    fit = lts(0, "y ~ .", FRAMES[kind], nan_policy="omit")
    create_design = np.c_[X, create_dummies()]
    expected = assert_fit_matches(fit, create_design, np.delete(ROW, [4, 7])).predict(
        create_design[1:3]
    )
    assert fit.names == ("intercept", "x", "t[T.b]", "t[T.c]")
    for name, new in FRAMES.items():
        assert_close(
            fit.predict({k: new[k][1:3] for k in "xt"} if name == "dict" else new[1:3]), expected
        )
    with pytest.raises(ValueError, match="'x' holds missing.*row 4"):
        lts(0, "y ~ x + t", FRAMES[kind])


@pytest.mark.parametrize("convert", [lambda d: pd.DataFrame(d).convert_dtypes(), pl.DataFrame])
def test_nullable_integers_and_booleans(convert):
    columns = {"y": Y, "g": [None, *G[1:].tolist()], "flag": [*(Z > 1)[:-1].tolist(), None]}
    fit = lts(0, "y ~ flag + C(g)", convert(columns), nan_policy="omit")
    truth = assert_fit_matches(fit, np.c_[Z > 1, create_dummies()], ROW[1:-1])
    assert_close(fit.predict(convert(columns)[1:-1]), truth.fitted)


@pytest.mark.parametrize("term", ["t", "C(t)"])
@pytest.mark.parametrize("dtype", [object, "category"])
def test_level_of_omitted_rows_is_dropped(data, term, dtype):
    data = data.assign(t=np.where(ROW < 2, "_", TEXT), z=np.where(ROW < 2, -1, Z))
    fit = lts(0, f"y ~ log(z) + {term}", data.astype({"t": dtype}), nan_policy="omit")
    assert_fit_matches(fit, np.c_[np.log(Z), create_dummies()], ROW[2:])
    with pytest.raises(ValueError, match="'t' holds a level"):
        fit.predict({"z": 1, "t": "_"})


def test_transforms_fit_to_the_retained_rows(data):
    rows = np.setdiff1d(ROW, [1, 2, 3, 4, 5, X.argmax(), X.argmin()])
    data = data.assign(y=np.where(np.isin(ROW, [X.argmax(), X.argmin()]), np.nan, Y), w=1.0)
    for row, name, value in ((1, "x", np.nan), (2, "x", np.inf), (3, "z", -1), (4, "z", 0)):
        data.iloc[row, data.columns.get_loc(name)] = value
    data.iloc[5, -1] = np.nan
    x, logs = X[rows], np.log(Z)
    standard = (logs - logs[rows].mean()) / logs[rows].std(ddof=1)
    triangle = np.linalg.qr(np.vander(x, 3, increasing=True), mode="r")
    orthogonal = np.vander(X, 3, True) @ np.linalg.inv(triangle) * np.sign(np.diag(triangle))
    spline = BSpline(np.repeat([x.min(), x.max()], 3), np.eye(3), 2)(X)
    for terms, columns in {
        "center(x) + I(center(x)**2)": np.c_[X - x.mean(), (X - x.mean()) ** 2],
        "poly(x, 2)": orthogonal[:, 1:],
        "bs(x, degree=2)": spline[:, 1:],
    }.items():
        fit = lts(0, f"y ~ {terms} + scale(log(z))", data, nan_policy="omit", weights="w")
        truth = assert_fit_matches(fit, np.c_[columns, standard], rows, weights=np.ones(len(rows)))
        assert_close(fit.predict(data.iloc[rows[:3]]), truth.fitted[:3])


def test_comparison_does_not_hide_a_missing_value(data):
    data = data.assign(z=np.where(ROW == 9, np.nan, Z), t=np.where(ROW == 3, None, TEXT))
    fit = lts(0, "y ~ x + I(z > 1) + I(t == 'b')", data, nan_policy="omit")
    assert_fit_matches(fit, np.c_[X, Z > 1, G == 2], np.delete(ROW, [3, 9]))


def test_lag_does_not_skip_omitted_rows(data):
    data = data.assign(y=np.where(ROW == 9, np.nan, Y))
    fit = lts(0, "y ~ lag(x) + t", data, nan_policy="omit")
    assert_fit_matches(fit, np.c_[np.roll(X, 1), create_dummies()], np.delete(ROW, [0, 9]))
    with pytest.raises(ValueError, match=r"cannot predict.*lag\(x\)"):
        fit.predict(data)


@pytest.mark.parametrize("term", ["I(x - x.mean())", "I(x > x.median())", "I(z / z.max())"])
def test_terms_that_depend_on_other_rows_do_not_predict(data, term):
    with pytest.raises(ValueError, match="depends on other rows"):
        lts(0, f"y ~ {term} + t", data).predict(data[:5])


def test_cluster_labels_follow_the_omitted_rows(data):
    data = data.assign(z=np.where(ROW % 20 == 3, -1, Z), firm=ROW // 4)
    rows = ROW % 20 != 3
    fit = lts(0, "y ~ log(z) + t", data, nan_policy="omit")
    truth = assert_fit_matches(fit, np.c_[np.log(Z), create_dummies()], rows)
    assert_close(
        fit.bootstrap(1, 20, Cluster(data.firm)).replicates,
        truth.bootstrap(1, 20, Cluster(ROW[rows] // 4)).replicates,
    )


def test_callers_variables_are_copied(data, monkeypatch):
    table, shift, scale = np.array([0.0, 1, 5, 2]), 2.0, "not the transform"  # noqa: F841
    formula = "y ~ raise_to_power(z) + table[g] + I(scale(x) + shift * math.e)"
    [fit] = [lts(key, formula, data) for key in [0]]
    standard = (X - X.mean()) / X.std(ddof=1)
    expected = assert_fit_matches(
        fit, np.c_[Z**2 * math.pi, table[G], standard + 2 * math.e]
    ).fitted
    new = data.assign(shift=0, table=0)
    table[:], data.iloc[:, :3] = 0, 0.0
    assert_close(fit.predict(new), expected)
    assert_close(pickle.loads(pickle.dumps(fit)).predict(new), expected)
    monkeypatch.setitem(globals(), "POWER", 3)
    with pytest.raises(ValueError, match=r"raise_to_power\(z\).*has changed"):
        fit.predict(new)


def test_changed_closure_raises_in_predict(data):
    def apply_hinge(values):
        return np.maximum(values, knot)

    knot = 0.2
    fit = lts(0, "y ~ apply_hinge(x) + t", data)
    assert_close(
        fit.predict(data),
        assert_fit_matches(fit, np.c_[np.maximum(X, 0.2), create_dummies()]).fitted,
    )
    knot = 1.0
    with pytest.raises(ValueError, match=r"apply_hinge\(x\).*has changed"):
        fit.predict(data)


def test_variable_with_a_value_per_row_is_a_column(data):
    extra = np.where(ROW == 5, np.nan, Z)
    fit = lts(0, "y ~ extra + t", data, nan_policy="omit")
    truth = assert_fit_matches(fit, np.c_[Z, create_dummies()], ROW != 5)
    assert_close(fit.predict({"extra": 2, "t": "c"}), truth.predict([[2, 0, 1]]))
    with pytest.raises(ValueError, match="lacks.*'extra'"):
        fit.predict(data)
    extra = np.c_[X, create_dummies()]
    with pytest.raises(ValueError, match="cannot predict"):
        lts(0, "y ~ extra", data).predict(data)
    extra = pd.Series(Z)  # noqa: F841
    with pytest.raises(ValueError, match="indexes of data and extra"):
        lts(0, "y ~ extra + t", data)


def test_quoted_names(data):
    data = data.rename(columns={"x": "x 1", "g": "g.2"})
    fit = lts(0, "y ~ center(`x 1`) + C(Q('g.2'))", data)
    assert_close(
        fit.predict(data[:4]),
        assert_fit_matches(fit, np.c_[X - X.mean(), create_dummies()]).fitted[:4],
    )


def test_no_intercept(data):
    for formula, intercept in (("y ~ x + t", False), ("y ~ x + t - 1", True), ("y ~ 0+x+t", False)):
        fit = lts(0, formula, data, intercept=intercept)
        assert_close(
            fit.predict(data),
            assert_fit_matches(fit, np.c_[X, G == 1, create_dummies()], intercept=False).fitted,
        )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("~ x", {}, "one numeric response"),
        ("t ~ x", {}, "one numeric response"),
        ("y ~ x | g", {}, r"`\|` for fixed or random effects.*C\(firm\)"),
        ("y ~ x + (1 | g)", {}, "fixed or random effects"),
        ("y ~ x + x**2", {}, r"I\(x\*\*2\)"),
        ("y ~ x^3", {}, r"I\(x\*\*3\)"),
        ("y ~ x*x", {}, r"I\(x\*\*2\)"),
        ("y ~ x:z:x", {}, r"I\(x\*\*2\)"),
        ("y ~ log(z)**2", {}, r"I\(log\(z\)\*\*2\)"),
        ("y ~ x + y", {}, "response 'y' is also among"),
        ("log(z) ~ x:z", {}, "response 'z' is also among"),
        ("y ~ nowhere", {}, "nowhere"),
        ("y ~ log(x)", {}, "log.*nan_policy"),
        ("y ~ C(t, levels=['a', 'b'])", {}, "levels"),
        ("y ~ log(center(x))", {"nan_policy": "omit"}, "makes others NaN"),
        ("y ~ x", {"weights": "w"}, "no column"),
    ],
)
def test_invalid_formulas_raise_value_error(data, formula, options, message):
    with pytest.raises(ValueError, match=message):
        lts(0, formula, data, **options)


def test_interactions_of_sums_and_change_scores_are_accepted(data):
    assert_fit_matches(lts(0, "y ~ (x + z)**2", data), np.c_[X, Z, X * Z])
    assert_fit_matches(lts(0, "I(y - x) ~ x + t", data), np.c_[X, create_dummies()], y=Y - X)


def test_time_spans_count_as_seconds(data):
    start, spans = pd.Timestamp("2020-01-01"), pd.to_timedelta(np.round(600 * Z), "s")
    data = data.assign(span=spans, start=start, end=start + spans)
    for term in ("span", "I(end - start)"):
        fit = lts(0, f"y ~ {term} + t", data)
        assert_close(
            fit.predict(data[:4]),
            assert_fit_matches(fit, np.c_[np.round(600 * Z), create_dummies()]).fitted[:4],
        )


@pytest.mark.parametrize("term", ["name", "C(code)", "C(code + 1)", "C(code % 200):C(code // 200)"])
def test_terms_with_too_many_levels_raise_before_allocation(term):
    codes = np.arange(80_000) // 2
    with pytest.raises(ValueError, match="40,000 levels"):
        lts(0, f"y ~ {term}", {"y": 1.0 * codes, "code": codes, "name": codes.astype(str)})
