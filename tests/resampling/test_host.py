"""`jit=False`: any Python function, on the data in their own types."""

import functools
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, roc_auc_score

import jboot
from jboot import schemes

RANDOM = np.random.default_rng(3)
X, Y = RANDOM.exponential(size=(2, 24))
EQUAL, UNEQUAL = RANDOM.permutation(np.arange(24) % 8), np.minimum(np.arange(24) // 2, 7)
FRAME = pd.DataFrame({"x": X, "y": Y, "firm": [f"f{g}" for g in UNEQUAL], "note": [None, "a"] * 12})


def run_on_host(statistic, data, count=60, scheme=None, **options):
    return jboot.bootstrap(1, statistic, data, count, scheme, jit=False, **options)


def get_drawn_rows(n=24, count=60):
    return jboot.bootstrap(1, lambda rows: rows, np.arange(n), count).replicates.astype(int)


def compute_std(x):
    return x.std()


def compute_weighted_std(x, w):
    return (w * (x - (w * x).sum()) ** 2).sum() ** 0.5


class Halves(schemes.Scheme):
    def indices(self, key, n):
        return jax.random.permutation(key, n)[: n // 2]


SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("scheme", "weighted"),
    [
        (schemes.Iid(), False),
        (schemes.Stationary(), False),
        SLOW(schemes.Cluster(EQUAL), False),
        SLOW(schemes.Stratified(EQUAL), False),
        SLOW(schemes.MovingBlock(3), False),
        SLOW(schemes.MOutOfN(9), False),
        SLOW(schemes.Subsampling(9), False),
        SLOW(schemes.Parametric(lambda key, x: x * jax.random.exponential(key, x.shape)), False),
        SLOW(Halves(), False),
        SLOW(schemes.Iid(), True),
        SLOW(schemes.Bayesian(), True),
        SLOW(schemes.CircularBlock(), True),
        SLOW(schemes.Cluster(UNEQUAL), True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_scheme_and_interval_agrees_with_the_jitted_one(scheme, weighted):
    statistic = compute_weighted_std if weighted else compute_std
    host = run_on_host(statistic, X, 60, scheme, weighted=weighted)
    jitted = jboot.bootstrap(1, statistic, X, 60, scheme, weighted=weighted)
    np.testing.assert_allclose(host.replicates, jitted.replicates, 1e-4)
    assert (host.default_method, host.block_length) == (jitted.default_method, jitted.block_length)
    methods = [None, "percentile"]
    if type(scheme) in (schemes.Iid, schemes.Stratified) or getattr(scheme, "labels", 0) is EQUAL:
        methods += ["bca", "studentized", "calibrated"]
    for method in methods:
        for of in (lambda boot: boot, lambda boot: boot.map(np.log))[: 1 + (method is None)]:
            np.testing.assert_allclose(
                of(host).interval(0.8, method), of(jitted).interval(0.8, method), 5e-3, 1e-3
            )


def test_library_functions_receive_the_same_resamples_in_float64():
    rows, labels = get_drawn_rows(), (X > 0.7).astype(int)
    boot = run_on_host(np.median, 1e12 + X)
    np.testing.assert_array_equal(boot.replicates, np.median((1e12 + X)[rows], axis=1))
    boot = run_on_host(scipy.stats.spearmanr, (X, Y))
    assert boot.labels() == ["statistic", "pvalue"]
    np.testing.assert_allclose(boot.replicates, [scipy.stats.spearmanr(X[r], Y[r]) for r in rows])
    assert run_on_host(scipy.stats.pearsonr, (X, Y)).estimate[0] == pytest.approx(
        np.corrcoef(X, Y)[0, 1]
    )
    boot = run_on_host(roc_auc_score, (labels, Y))
    np.testing.assert_allclose(boot.replicates, [roc_auc_score(labels[r], Y[r]) for r in rows])
    assert np.isfinite(boot.acceleration) and boot.acceleration != 0
    assert run_on_host(lambda x: (x * x).mean(), np.uint8([100, 200])).estimate == 25_000
    texts = np.where(labels, "cat", "dog")
    boot = run_on_host(accuracy_score, (list(texts), ["cat"] * 24))
    np.testing.assert_allclose(boot.replicates, labels[rows].mean(axis=1))


@pytest.mark.parametrize("paired", [True, False])
def test_bca_matches_scipy_on_the_same_replicates(paired):
    def compute_ratio(x, y, axis):
        return x.mean(axis=axis) / y.mean(axis=axis)

    data = (X, Y) if paired else (X, Y[:15])
    boot = run_on_host(compute_ratio, data, 500, None if paired else schemes.Independent())
    earlier = type("Earlier", (), {"bootstrap_distribution": boot.replicates})()
    peer = scipy.stats.bootstrap(
        data, compute_ratio, paired=paired, n_resamples=0, bootstrap_result=earlier
    )
    np.testing.assert_allclose(boot.interval(), peer.confidence_interval, 1e-9)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(-5, 5), min_size=24, max_size=24), st.integers(1, 70))
def test_vectorized_calls_match_sequential_calls(values, batch_size):
    quartiles = functools.partial(np.quantile, q=[0.25, 0.5, 0.75])
    vectorized = run_on_host(quartiles, values, batch_size=batch_size, vectorized=True)
    sequential = run_on_host(lambda x: quartiles(x), values)
    np.testing.assert_array_equal(vectorized.replicates, sequential.replicates)
    np.testing.assert_allclose(vectorized.acceleration, sequential.acceleration)


def test_vectorized_function_receives_batches():
    shapes = []

    def mean(x, axis=None):
        shapes.append(x.shape)
        return x.mean(axis)

    run_on_host(mean, X, 1000, vectorized=True)
    assert len(shapes) < 12 and (1000, 24) in shapes


@pytest.mark.parametrize("values", [np.sort(X), X, np.resize([1.0, 2, 9], 24)])
def test_user_function_with_axis_is_not_vectorized_by_default(values):
    def compute_relative_mean(x, axis=None):
        return x.mean(axis) / x.max()

    drawn = values[get_drawn_rows()]
    np.testing.assert_allclose(
        run_on_host(compute_relative_mean, values).replicates, drawn.mean(1) / drawn.max(1)
    )


@pytest.mark.parametrize(
    "frame", [FRAME, pl.DataFrame(FRAME.to_dict("list") | {"note": [None] * 24})]
)
def test_frames_keep_their_type_and_unread_missing_values_are_ignored(frame):
    def statistic(d):
        assert type(d) is type(frame) and list(d.columns) == ["x", "y", "firm"] or "note" in d
        return {"ratio": d["x"].mean() / d["y"].mean(), "share": (d["firm"] == "f7").mean()}

    rows, boot = get_drawn_rows(), run_on_host(statistic, frame, nan_policy="omit")
    np.testing.assert_allclose(boot.replicates["ratio"], X[rows].mean(1) / Y[rows].mean(1))
    np.testing.assert_allclose(boot.replicates["share"], (UNEQUAL[rows] == 7).mean(1))
    assert list(boot.summary().rows) == ["ratio", "share"]


def test_nan_policies_raise_omit_and_propagate():
    frame = FRAME.assign(x=FRAME.x.mask(FRAME.index == 2), y=FRAME.y.mask(FRAME.index == 5))

    def compute_total(d):
        return d[["x", "y"]].to_numpy().mean()

    with pytest.raises(ValueError, match="column 'x' holds NaN or inf, first in row 2"):
        run_on_host(compute_total, frame)
    omitted, dropped = (
        run_on_host(compute_total, frame, nan_policy="omit"),
        run_on_host(compute_total, FRAME.drop([2, 5])),
    )
    np.testing.assert_array_equal(omitted.replicates, dropped.replicates)
    passed = run_on_host(np.nanmean, frame.x.to_numpy(), nan_policy="propagate")
    np.testing.assert_allclose(
        passed.replicates, np.nanmean(frame.x.to_numpy()[get_drawn_rows()], 1)
    )


@pytest.mark.parametrize("first_income", [10, 90])
def test_comparison_does_not_hide_missing_values(first_income):
    frame = pd.DataFrame({"income": [first_income, 70, np.nan, 20, np.nan, 80], "note": None})

    def compute_share(d):
        return (d["income"] > 50).mean()

    with pytest.raises(ValueError, match="'income' holds NaN"):
        run_on_host(compute_share, frame)
    assert (
        run_on_host(compute_share, frame, nan_policy="omit").estimate
        == (2 + (first_income > 50)) / 4
    )


def test_vectorized_function_of_the_wrong_shape_raises():
    with pytest.raises(ValueError, match=r"shape \(\); expected"):
        run_on_host(lambda x, axis=None: x.mean(), X, vectorized=True)
    np.testing.assert_allclose(
        run_on_host(np.cumsum, X, 24).replicates, X[get_drawn_rows(24, 24)].cumsum(1)
    )


def test_series_is_aligned_by_its_labels():
    boot = run_on_host(lambda d: d["firm"].value_counts(), FRAME)
    counts = [(UNEQUAL[get_drawn_rows()] == int(name[1])).sum(axis=1) for name in boot.labels()]
    np.testing.assert_array_equal(np.nan_to_num(boot.replicates), np.transpose(counts))
    assert run_on_host(lambda d: d[["x", "y"]].corr(), FRAME).labels()[1] == "x, y"


def test_resample_that_raises_fails_and_the_first_error_is_shown():
    def require_maximum(x):
        if x.max() < X.max():
            raise ArithmeticError("the <largest> is gone")
        return x.mean()

    with pytest.warns(jboot.BootstrapWarning, match="ArithmeticError: the <largest> is gone"):
        boot = run_on_host(require_maximum, X)
    np.testing.assert_array_equal(np.isnan(boot.replicates), X[get_drawn_rows()].max(1) < X.max())
    assert boot.status & jboot.Status.FAILED_REPLICATES
    assert "the &lt;largest&gt; is gone" in boot.summary()._repr_html_()
    with pytest.raises(ZeroDivisionError):
        run_on_host(lambda x: 1 // 0, X)


def test_later_intervals_never_use_a_changed_function_or_data(capsys):
    power, values = [2], X.copy()

    def compute_moment(x):
        x.sort()
        return (x ** power[0]).mean()

    boot = run_on_host(compute_moment, values, progress=True)
    assert "60/60" in capsys.readouterr().err and (values == X).all()
    power[0], values[:] = 5, 0
    expected = scipy.stats.skew(X**2) / 6 / 24**0.5
    assert boot.acceleration == pytest.approx(expected)
    with pytest.raises(ValueError, match="changed since"):
        boot.interval(0.8, "studentized")
    for result in (boot, run_on_host(np.mean, X**2, 9)):
        assert pickle.loads(pickle.dumps(result)).acceleration == pytest.approx(expected)


def test_statistic_that_needs_all_rows_has_no_jackknife():
    assert run_on_host(lambda x: x @ Y, X).default_method == "bc"


def test_unsupported_host_calls_raise_value_error():
    with pytest.raises(ValueError, match="eager call"):
        jax.jit(lambda x: run_on_host(np.median, x).estimate)(X)
    with pytest.raises(ValueError, match="must then be jitted"):
        run_on_host(compute_weighted_std, X, weighted=True).interval(method="abc")
    with pytest.raises(ValueError, match="holds text"):
        run_on_host(lambda x: "high", X)


@pytest.mark.parametrize(
    ("statistic", "data"),
    [
        (np.median, X),
        (scipy.stats.spearmanr, (X, Y)),
        (roc_auc_score, (X > 1, Y)),
        (lambda d: d.groupby("firm")["x"].mean(), FRAME),
        (lambda d: d["x"].quantile(0.2), FRAME),
        (lambda d: (d["firm"] == "f1").mean(), FRAME),
        (accuracy_score, (FRAME.firm, FRAME.firm)),
    ],
)
def test_tracing_errors_suggest_jit_false(statistic, data):
    with pytest.raises(ValueError, match="jit=False"):
        jboot.bootstrap(0, statistic, data)
