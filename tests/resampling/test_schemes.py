import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import signal
from scipy import stats as scipy_stats

import jboot
from jboot import schemes, stats
from jboot._core import runner

ROWS = np.arange(24.0)


def get_drawn_rows(scheme=None, count=300, **options):
    return jboot.bootstrap(5, jnp.asarray, ROWS, count, scheme, **options).replicates.astype(int)


def test_resamples_do_not_depend_on_batches_count_or_devices():
    expected = get_drawn_rows()
    for options in (
        {"batch_size": 7},
        {"progress": True},
        {"mesh": jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))},
    ):
        np.testing.assert_array_equal(get_drawn_rows(**options), expected)
    np.testing.assert_array_equal(get_drawn_rows(count=11), expected[:11])


def test_pytree_rows_stay_aligned_and_weights_are_counts():
    boot = jboot.bootstrap(
        5, lambda d: d["a"] - d["b"][:, 0], {"a": ROWS, "b": np.c_[ROWS, ROWS]}, 9
    )
    assert not boot.replicates.any()
    weights = jboot.bootstrap(5, lambda _, w: w, ROWS, 300, weighted=True).replicates
    np.testing.assert_allclose(
        24 * weights, [np.bincount(row, minlength=24) for row in get_drawn_rows()], 1e-6
    )


def test_integers_can_index_and_do_not_overflow():
    table = jnp.arange(24.0) ** 2
    assert jboot.bootstrap(0, lambda i: table[i].mean(), np.arange(24)).estimate == pytest.approx(
        np.mean(ROWS**2)
    )
    assert jboot.bootstrap(
        0, lambda x: (x * x).mean(), [100_000, 300_000]
    ).estimate == pytest.approx(5e10)


def test_strata_keep_their_rows():
    labels = np.array(list("abbccc") * 4)
    rows = get_drawn_rows(schemes.Stratified(labels))
    assert (labels[rows] == labels).all()
    assert len(np.unique(rows)) == 24


@pytest.mark.parametrize("scheme", [schemes.MovingBlock(6), schemes.CircularBlock(6)])
def test_blocks_are_consecutive_rows(scheme):
    blocks = get_drawn_rows(scheme).reshape(-1, 6)
    assert (np.diff(blocks) % 24 == 1).all()
    assert blocks[:, 0].max() == (18 if isinstance(scheme, schemes.MovingBlock) else 23)


def test_stationary_blocks_are_geometric_and_uniform():
    rows = get_drawn_rows(schemes.Stationary(4), 3000)
    assert np.mean(np.diff(rows) % 24 != 1) == pytest.approx(0.25 * 23 / 24, abs=0.006)
    for position in (0, 13):
        assert scipy_stats.chisquare(np.bincount(rows[:, position])).pvalue > 1e-3


@pytest.mark.parametrize(("n", "length"), [(50, 1), (65_536, 3), (70_001, 900)])
def test_stationary_mean_length_holds_at_any_size(n, length):
    keys = jax.random.split(jax.random.key(0), 40)
    rows = np.array(jax.jit(jax.vmap(lambda key: schemes.Stationary(length).indices(key, n)))(keys))
    assert rows.min() >= 0 and rows.max() < n
    assert np.mean(np.diff(rows) % n != 1) == pytest.approx((1 - 1 / n) / length, rel=0.06)


@pytest.mark.parametrize("scheme", [schemes.CircularBlock, schemes.Stationary])
def test_automatic_blocks_find_the_long_run_variance(scheme, random):
    series = signal.lfilter([1], [1, -0.5], random.normal(size=8000))
    assert jboot.bootstrap(0, stats.mean, series, 400, scheme()).standard_error == pytest.approx(
        2 / 8000**0.5, 0.15
    )
    theory = (1.5 * (2 * 0.5 / (1 - 0.25)) ** 2 * 8000) ** (1 / 3)
    assert jboot.optimal_block_length(series) == pytest.approx(theory, 0.3)


@pytest.mark.parametrize("sizes", [[4] * 30, [2, 3, 7] * 10])
def test_clusters_act_as_single_rows(sizes, random):
    labels = random.permutation(np.repeat(np.arange(30), sizes))
    values = random.exponential(size=30)[labels] + 0.1 * random.normal(size=len(labels))
    boot = jboot.bootstrap(0, stats.mean, values, scheme=schemes.Cluster(labels))
    totals = (np.bincount(labels, values), np.bincount(labels))
    expected = jboot.bootstrap(0, lambda d: d[0].sum() / d[1].sum(), totals)
    np.testing.assert_allclose(boot.replicates, expected.replicates, 1e-5)
    assert boot.acceleration == pytest.approx(expected.acceleration, abs=1e-4)


@pytest.mark.parametrize("n", [60, 6001])
def test_acceleration_is_the_skewness_within_strata(n, random):
    labels = np.arange(n) % 3
    noise = np.sort(random.exponential(size=n) ** 2)
    centred = noise - np.array([noise[labels == g].mean() for g in range(3)])[labels]
    expected = np.sum(centred**3) / np.sum(centred**2) ** 1.5 / 6
    stratified = jboot.bootstrap(0, stats.mean, noise + 9 * labels, 9, schemes.Stratified(labels))
    assert stratified.acceleration == pytest.approx(expected, abs=1e-4 if n < 100 else 0.006)
    assert jboot.bootstrap(0, stats.mean, noise, 9).acceleration == pytest.approx(
        expected, abs=0.006
    )


def draw_normal_sample(key, x):
    return x.mean() + x.std() * jax.random.normal(key, x.shape)


class Reversed(schemes.Scheme):
    def indices(self, key, n):
        return n - 1 - jax.random.randint(key, (n,), 0, n)


@pytest.mark.parametrize(
    "scheme",
    [
        schemes.MOutOfN(30),
        schemes.Subsampling(120),
        schemes.Bayesian(),
        schemes.Parametric(draw_normal_sample),
        Reversed(),
    ],
    ids=lambda scheme: type(scheme).__name__,
)
def test_standard_error_of_a_mean_and_rejection_of_bca(scheme, random):
    values = random.normal(5, size=200)
    boot = jboot.bootstrap(0, stats.mean, values, scheme=scheme)
    assert boot.standard_error == pytest.approx(values.std() / 200**0.5, 0.06)
    assert boot.interval().low < values.mean() < boot.interval().high
    with pytest.raises(ValueError, match=f"not available with {type(scheme).__name__}: it"):
        boot.interval(0.9, "bca")


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (schemes.MovingBlock(2.5), "must be an integer"),
        (schemes.Bayesian(), "weighted=True"),
        (schemes.Stratified([0, 1]), "labels have shape"),
        (schemes.Stratified([np.nan] + [1] * 23), "missing"),
        (schemes.MovingBlock(24), "block_length"),
        (schemes.Subsampling(24), "m must be below"),
        (schemes.Wild(), "fit.bootstrap"),
        (schemes.Iid, "instance"),
    ],
)
def test_invalid_schemes_raise_value_error(scheme, message):
    with pytest.raises(ValueError, match=message):
        jboot.bootstrap(0, jnp.std, ROWS, scheme=scheme)


@jax.jit
def compute_traced_statistics(x, q):
    return stats.median(x), stats.quantile(x, q), stats.trimmed_mean(x, 0.2)


@given(arrays(float, (14, 2), elements=st.integers(-5, 5).map(lambda v: v / 4)), st.floats(0, 1))
def test_fast_statistics_match_numpy(x, q):
    expected = np.median(x, axis=0), np.quantile(x, q, axis=0), scipy_stats.trim_mean(x, 0.2)
    np.testing.assert_allclose(compute_traced_statistics(x, q), expected, atol=1e-5)
    np.testing.assert_allclose(compute_traced_statistics.__wrapped__(x, q), expected, atol=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
def test_fast_statistics_receive_the_same_resamples(weighted, random):
    values = random.normal(size=24)
    resamples = values[get_drawn_rows()]
    for fast, plain in (
        (stats.median, np.median(resamples, axis=1)),
        (stats.trimmed_mean, scipy_stats.trim_mean(resamples, 0.1, axis=1)),
    ):
        np.testing.assert_allclose(
            jboot.bootstrap(5, fast, values, 300, weighted=weighted).replicates, plain, atol=1e-5
        )


def test_lapack_statistic_runs_in_one_thread(random, monkeypatch):
    """Two such programs at once can hang XLA's thread pool."""
    drawn_before = get_drawn_rows()
    monkeypatch.setattr(runner, "_thread_pool", None)
    rows = random.normal(size=(24, 3))
    boot = jboot.bootstrap(5, lambda x: jnp.linalg.solve(x.T @ x, x.sum(axis=0)), rows, 300)
    expected = [np.linalg.solve(x.T @ x, x.sum(axis=0)) for x in rows[drawn_before]]
    np.testing.assert_allclose(boot.replicates, expected, atol=1e-4)


@given(st.lists(st.integers(0, 3), min_size=6, max_size=6), st.floats(0, 1))
def test_counts_as_weights_equal_repeated_rows(counts, q):
    x, counts = np.array([40, 12, 15, 99, 19, 26, 71]), np.array([1, *counts])
    repeated = np.repeat(x, counts)
    for weights in (counts, counts / 7, jnp.asarray(counts)):
        assert stats.quantile(x, q, weights) == pytest.approx(np.quantile(repeated, q), 1e-4)
        assert stats.trimmed_mean(x, 0.25, weights) == pytest.approx(
            scipy_stats.trim_mean(repeated, 0.25), 1e-4
        )


@given(arrays(float, 6, elements=st.floats(1e-9, 9)), st.integers(1, 20), st.floats(0, 1))
def test_rows_of_weight_zero_equal_no_rows(weights, extra_count, q):
    x = np.array([12.0, 15, 19, 26, 40, 71])
    padded = np.r_[x, np.linspace(-50, 200, extra_count)], np.r_[weights, np.zeros(extra_count)]
    for statistic, setting in ((stats.quantile, q), (stats.trimmed_mean, 0.2)):
        expected = statistic(x, setting, weights)
        assert statistic(padded[0], setting, padded[1]) == pytest.approx(expected)


def test_constructors_take_only_documented_parameters():
    for name in schemes.__all__:
        scheme = getattr(schemes, name)
        assert all(
            f"{parameter}: " in scheme.__doc__ for parameter in inspect.signature(scheme).parameters
        )
    for scheme in (schemes.Cluster, schemes.MovingBlock):
        with pytest.raises(TypeError, match="positional"):
            scheme("firm", "year")
