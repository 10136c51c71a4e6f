"""Frames by column name, labels by name, and statistics of several arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jboot
from jboot import schemes, stats

RANDOM = np.random.default_rng(4)
X, Y = RANDOM.exponential(size=(2, 40))
FIRM = RANDOM.permutation(np.repeat(np.arange(8), [1, 2, 2, 3, 5, 7, 8, 12]))
TABLE = {
    "note": ["a", None] * 20,
    "y": Y,
    "x": X,
    "gaps": np.where(X > 1, np.nan, X),
    "stamp": 1_700_000_000_000 + np.arange(40),
    "firm": [f"f{g}" for g in FIRM],
    "code": FIRM,
}
FRAME = pd.DataFrame(TABLE)


def compute_replicates(statistic, data, scheme=None, **options):
    return jboot.bootstrap(2, statistic, data, 50, scheme, **options).replicates


@pytest.mark.parametrize(
    "frame", [FRAME, pl.DataFrame(TABLE), pa.table(TABLE)], ids=["pandas", "polars", "arrow"]
)
def test_columns_are_read_by_name_and_unread_ones_are_ignored(frame):
    expected = compute_replicates(lambda d: d[0].mean() / d[1].mean(), (X, Y))
    for statistic in (
        lambda d: d["x"].mean() / d.y.mean(),
        jax.jit(lambda d: d["x"].sum() / len(d) / d[["x", "y"]][:, 1].mean()),
    ):
        for nan_policy in ("raise", "omit"):
            actual = compute_replicates(statistic, frame, nan_policy=nan_policy)
            np.testing.assert_allclose(actual, expected, 1e-5)


def test_nan_policy_applies_to_read_columns():
    with pytest.raises(ValueError, match=r"data\['gaps'\] holds NaN"):
        compute_replicates(lambda d: d["gaps"].mean(), FRAME)
    boot = jboot.bootstrap(0, lambda d: d["gaps"].mean(), FRAME, nan_policy="omit")
    assert boot.estimate == pytest.approx(X[X <= 1].mean())


@pytest.mark.parametrize("codes", [FIRM, pd.array(FIRM), pd.array([None, *FIRM[1:]], "Int64")])
def test_integer_column_can_index(codes):
    rates, frame = jnp.arange(8.0), FRAME.assign(code=codes)
    boot = jboot.bootstrap(
        0, lambda d: (rates[d["code"]] * d["x"]).mean(), frame, 9, nan_policy="omit"
    )
    assert boot.estimate == pytest.approx((FIRM * X)[frame.code.notna()].mean())


@pytest.mark.parametrize(
    ("statistic", "message"),
    [
        (lambda d: d[:, 0].mean(), "to_numpy"),
        (lambda d: d[0].mean(), "to_numpy"),
        (lambda d: d.mean(axis=0), "to_numpy"),
        (lambda d: jnp.mean(d), "to_numpy"),
        (lambda d: d["z"].mean(), "no column 'z'"),
        (lambda d: d["note"].mean(), "'note' holds text"),
        (lambda x, y: x.mean(), r"pass data=\(x, y\)"),
    ],
)
def test_unsupported_frame_access_names_the_fix(statistic, message):
    with pytest.raises(ValueError, match=message):
        compute_replicates(statistic, FRAME)


def test_rows_are_labelled_by_keys_or_columns():
    def get_labels(statistic, data=FRAME[["y", "x"]]):
        return list(jboot.bootstrap(0, statistic, data, 9).summary(0.5).to_frame().index)

    assert get_labels(stats.mean) == get_labels(functools.partial(jnp.std, axis=0)) == ["y", "x"]
    assert get_labels(lambda d: jax.tree.map(jnp.mean, d)) == ["y", "x"]
    assert get_labels(lambda d: {k: v.max() for k, v in d.items()}, FRAME[["x", "note"]]) == ["x"]
    assert get_labels(stats.mean, FRAME["x"]) == ["x"]
    quartiles = functools.partial(stats.quantile, q=[0.25, 0.75])
    assert get_labels(quartiles) == ["y[0]", "x[0]", "y[1]", "x[1]"]


def test_statistic_may_take_each_member_of_a_tuple():
    expected = compute_replicates(lambda d: d[0].mean() - d[1].mean(), (X, Y))
    np.testing.assert_allclose(
        compute_replicates(lambda x, y: x.mean() - y.mean(), (X, Y)), expected
    )
    weighted = compute_replicates(lambda x, y, w: w @ (x - y), [X, Y], weighted=True)
    np.testing.assert_allclose(weighted, expected, atol=1e-5)
    with pytest.raises(ValueError, match="Independent"):
        compute_replicates(lambda x, y: x.mean() - y.mean(), (X, Y[:9]))
    with pytest.raises(ValueError, match="weighted=True"):
        compute_replicates(lambda data, weights: weights * data[0], (X, Y))
    for jit in (True, False):
        with pytest.raises(ValueError, match=r"pass x, not \(x,\)"):
            compute_replicates(lambda x: x.mean(), (X,), jit=jit)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [schemes.Cluster, schemes.Stratified])
def test_scheme_names_a_column(scheme):
    expected = compute_replicates(stats.mean, X, scheme(FIRM))
    actual = compute_replicates(stats.mean, FRAME[["firm", "x"]], scheme("firm"))
    np.testing.assert_allclose(actual[:, 0], expected)
    columns = {"x": X, "firm": TABLE["firm"]}
    for data, jit in ((FRAME, True), (FRAME, False), (columns, True), (frozendict(columns), True)):
        actual = compute_replicates(lambda d: d["x"].mean(), data, scheme("firm"), jit=jit)
        np.testing.assert_allclose(actual, expected, 1e-5)
    with pytest.raises(ValueError, match="names the column 'frim', but data has only"):
        compute_replicates(stats.mean, FRAME, scheme("frim"))
