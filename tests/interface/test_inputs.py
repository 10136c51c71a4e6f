import subprocess
import sys
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jboot
from jboot import stats

if TYPE_CHECKING:
    from jax import Array

_random = np.random.default_rng(0)
X = _random.permutation(60).astype(float)
Y = (X / 4 + 2 * _random.normal(size=60) + 40 * (np.arange(60) < 5)).round()


def compute_all_fits(x, y, key=0):
    fit = jboot.lws(key, x, y)
    return np.r_[fit.coef, fit.predict(x), jboot.kernel_regression(x, y).predict(x)]


def make_read_only(values):
    return np.broadcast_to(values, values.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda v: v.astype(int),
        lambda v: v.astype(np.int8),
        make_read_only,
        lambda v: v.repeat(2)[::2],
        lambda v: v.astype(object),
        np.ma.array,
        pd.Series,
        pl.Series,
        lambda v: pd.Series(v, dtype="Int64"),
        lambda v: pl.Series(v.astype(int)),
        lambda v: pd.array(v.astype(int)),
        lambda v: pa.chunked_array([v]),
    ],
)
def test_forms_of_data(convert):
    np.testing.assert_allclose(compute_all_fits(convert(X), convert(Y)), compute_all_fits(X, Y))
    assert (
        jboot.bootstrap(0, jnp.std, convert(Y)).interval()
        == jboot.bootstrap(0, jnp.std, Y).interval()
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda v: v[:, None],
        pd.DataFrame,
        pl.DataFrame,
        lambda v: pa.table({"a": v}),
        lambda v: pd.DataFrame({"a": v}, dtype="Float64"),
    ],
)
def test_one_column_is_a_vector(convert):
    np.testing.assert_allclose(compute_all_fits(convert(X), Y), compute_all_fits(X, Y))


def test_booleans():
    flags = X > 30
    assert jboot.bootstrap(0, jnp.mean, flags).estimate == pytest.approx(flags.mean())
    frame = pd.DataFrame({"x": X, "flag": pd.array(flags, "boolean")})
    np.testing.assert_allclose(jboot.lts(0, frame, Y).coef, jboot.lts(0, np.c_[X, flags], Y).coef)


@pytest.mark.parametrize(
    "key", [jax.random.key(7), jax.random.PRNGKey(7), np.int64(7), jnp.asarray(7)]
)
def test_forms_of_key(key):
    assert jboot.bootstrap(key, jnp.std, Y).interval() == jboot.bootstrap(7, jnp.std, Y).interval()


@pytest.mark.parametrize("implementation", ["rbg", "unsafe_rbg"])
def test_typed_and_raw_keys_of_other_generators_agree(implementation):
    def draw_replicates(key):
        return jboot.bootstrap(key, stats.mean, Y, 9).replicates

    with jax.default_prng_impl(implementation):
        expected = draw_replicates(jax.random.key(7))
        np.testing.assert_array_equal(draw_replicates(jax.random.PRNGKey(7)), expected)
        np.testing.assert_allclose(jax.jit(draw_replicates)(jax.random.PRNGKey(7)), expected, 1e-5)
        assert (draw_replicates(jax.random.PRNGKey(8)) != expected).any()


@pytest.mark.parametrize("values", [[1, None, 0], [True, None, False], [1.0, None, 0.0]])
@pytest.mark.parametrize("convert", [pd.array, pa.array, pl.Series])
@pytest.mark.parametrize("jit", [True, False])
def test_nullable_arrays_have_missing_values(values, convert, jit):
    with pytest.raises(ValueError, match="row 1.*nan_policy"):
        jboot.bootstrap(0, np.mean, convert(values), jit=jit)
    assert jboot.bootstrap(0, np.mean, convert(values), nan_policy="omit", jit=jit).estimate == 0.5


TIMES = np.datetime64("2023-11-14T22:13:20") + X.astype("m8[s]")


@pytest.mark.parametrize(
    "times",
    [
        1.7e9 + X,
        TIMES,
        TIMES.astype("M8[ns]"),
        pd.Series(TIMES).dt.tz_localize("UTC"),
        pl.Series(TIMES.astype("M8[us]")),
        TIMES.tolist(),
    ],
    ids=range(6),
)
def test_times(times):
    np.testing.assert_allclose(
        compute_all_fits(times, Y)[1:], compute_all_fits(X, Y)[1:], atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "unit"), [(1e8, 1), (0, 1e-12), (0, 1e12)])
def test_offsets_and_units(offset, unit):
    def compute_results(x, y):
        fit, curve = jboot.lws(0, x, y).reweighted(), jboot.kernel_regression(x, y)
        mean = jboot.bootstrap(0, jnp.mean, y).interval()
        return np.c_[
            fit.band(0, x[:3], n_resamples=99),
            fit.prediction_interval(0, x[:3], n_resamples=99),
            curve.band(0, x[:3], n_resamples=40),
            mean,
        ]

    actual = compute_results(17 * offset + unit * X, offset + unit * Y)
    np.testing.assert_allclose((actual - offset) / unit, compute_results(X, Y), atol=0.02)


@pytest.mark.parametrize("size", [1e10, 1e30, 1e300])
@pytest.mark.parametrize("column", [0, 1])
def test_enormous_outliers(size, column):
    def compute_results(size):
        data = np.c_[X, Y]
        data[7, column] = size
        fit = jboot.lws(0, *data.T)
        assert fit.outliers[7] and abs(fit.residuals[7]) > size / 100
        stage = fit.reweighted()
        return np.r_[fit.coef, fit.scale, stage.coef, stage.bootstrap(0, 99).standard_error]

    np.testing.assert_allclose(compute_results(size), compute_results(1e5), rtol=0.02)


def test_missing_values_are_named_or_omitted():
    y = pd.Series(Y, dtype="Float64").mask(np.arange(60) == 9)
    rest = np.arange(60) != 9
    calls = [
        lambda x, y, **options: jboot.lts(0, x, y, **options).coef,
        lambda x, y, **options: jboot.kernel_regression(x, y, **options).fitted,
        lambda x, y, **options: (
            jboot.bootstrap(0, lambda d: d[1].std(), (x, y), 9, **options).replicates
        ),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="row 9.*nan_policy='omit'"):
            call(X, y)
        np.testing.assert_array_equal(call(X, y, nan_policy="omit"), call(X[rest], Y[rest]))


FRAME = pd.DataFrame({"a": X, "b": X**2})
INVALID_CALLS = {
    "y is a masked array": lambda: jboot.lws(0, X, np.ma.masked_greater(Y, 30)),
    "X has 60 rows, y has 59": lambda: jboot.lws(0, X, Y[1:]),
    "indexes of X and y disagree": lambda: jboot.lws(0, FRAME, pd.Series(Y)[::-1]),
    "X column 'c' holds text": lambda: jboot.lws(0, FRAME.assign(c="1"), Y),
    "X column 'c' is categorical": lambda: jboot.lws(0, FRAME.assign(c=pd.Categorical(Y)), Y),
    "'c' is collinear with 'a', 'b'": lambda: jboot.lws(
        0, FRAME.assign(c=X + X**2 - np.median(X)), Y
    ),
    "'one' is constant": lambda: jboot.lws(0, FRAME.assign(one=1), Y),
    "more rows than coefficients": lambda: jboot.lws(0, FRAME[:3], Y[:3]),
    "y must have shape": lambda: jboot.lws(0, Y, FRAME),
    "the key comes first": lambda: jboot.lws(X, Y, 0),
    "rank_weights must never increase": lambda: jboot.lws(0, X, Y, np.linspace(0.1, 1, 60)),
    "rank_weights must give 60": lambda: jboot.lws(0, X, Y, [1, 0]),
    "rank_weights.t": lambda: jboot.lws(0, X, Y, jboot.RankWeights(t=70)),
    "rank_weights must keep more rows": lambda: jboot.lws(0, X, Y, jboot.RankWeights(t=0.01)),
    "h must be a whole number": lambda: jboot.lts(0, X, Y, 0.75),
    "weights must be non-negative": lambda: jboot.lts(0, X, Y, weights=X - 1),
    "X lacks the columns": lambda: jboot.lws(0, FRAME, Y).predict(FRAME[["a"]]),
    "x is constant": lambda: jboot.kernel_regression(0 * X, Y),
    "too few points": lambda: jboot.kernel_regression(X[:3], Y[:3]),
    "bandwidth must be positive": lambda: jboot.kernel_regression(X, Y, 0),
    "x is a random key": lambda: jboot.kernel_regression(jax.random.key(0), X, Y),
    "kernel must be one of": lambda: jboot.kernel_regression(X, Y, kernel="box"),
    "0.95 for 95%": lambda: jboot.bootstrap(0, jnp.std, Y).interval(95),
    "statistic must be a function": lambda: jboot.bootstrap(0, Y, jnp.std),
    "statistic cannot be traced": lambda: jboot.bootstrap(0, np.median, Y),
    "scheme=Independent": lambda: jboot.bootstrap(0, jnp.std, (X, Y[1:])),
    "would need about": lambda: jboot.bootstrap(0, lambda x: jnp.outer(x, x), Y, 10**9),
    "replicates of 2 values would need": lambda: jboot.lws(0, X, Y).bootstrap(0, 10**11),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_bad_input_names_its_cause(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()


def test_sums_over_a_million_rows(random):
    values = 100 + random.normal(size=1_000_003)
    boot = jboot.bootstrap(0, lambda x: x.mean(), values, 30, jboot.schemes.MOutOfN(1_000_000))
    assert boot.estimate == pytest.approx(values.mean(), abs=5e-5)
    assert boot.standard_error == pytest.approx(1e-3, 0.4)


@pytest.mark.slow
def test_loop_over_lengths_shares_compilations(compilations, mixture):
    before = compilations()
    for n in range(70, 130, 3):
        x, y = mixture(n, 2)
        jboot.lts(0, x, y), jboot.kernel_regression(x, y)
        jboot.bootstrap(0, jboot.stats.median, y).interval()
    assert compilations() - before <= 6


def test_import_changes_nothing_and_needs_no_extra():
    code = """
import sys, jax, optax
before = dict(jax.config.values)
import jboot
assert before == {name: jax.config.values[name] for name in before}
assert not {"pandas", "matplotlib", "sklearn", "tqdm", "formulaic"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # raises if importing had started the backend
sys.modules["sklearn"] = None
try:
    jboot.sklearn
except ImportError as error:
    print(error)
"""
    assert "'sklearn' extra" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_stats_reject_nan():
    with pytest.raises(ValueError, match="row 1"):
        stats.median([1, np.nan])


def test_annotations_may_name_what_only_a_type_checker_imports():
    def compute_product(x: Array, y: Array) -> Array:
        return (x * y).mean()

    def run_experiment(key: Array, shift: Array) -> Array:
        return 2.0 * shift

    def get_truth(shift: Array) -> Array:
        return shift

    x, grid = np.arange(9.0), {"shift": [1.0, 3.0]}
    for jit in (True, False):
        boot = jboot.bootstrap(0, compute_product, (x, x), 20, jit=jit)
        assert boot.estimate == pytest.approx(204 / 9)
    estimates = jboot.simulate(0, run_experiment, 2, grid=grid)
    assert jboot.performance(grid, get_truth, estimates)["bias"].tolist() == [1.0, 3.0]
