import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats as scipy_stats

import jboot
from jboot import schemes, stats
from jboot._core.distributions import compute_mean_square_quantiles
from jboot._resampling.widening import Widening

HALF = np.repeat(np.arange(6), [30, 6, 6, 6, 6, 6])
EQUAL = np.repeat(np.arange(6), 10)


def draw_clustered(labels, random, columns=2):
    return random.normal(size=(6, columns))[labels] + random.normal(size=(len(labels), columns))


@pytest.fixture(scope="module")
def boot():
    data = draw_clustered(HALF, np.random.default_rng(0))
    return jboot.bootstrap(0, stats.mean, data, 999, schemes.Cluster(HALF))


@pytest.mark.parametrize("sizes", [[3, 3], [5] * 6, [30, 6, 6, 6, 6, 6], [2] * 5000])
def test_widening_matches_satterthwaite(sizes):
    shares = np.divide(sizes, sum(sizes))
    bias, dof = 1 - 1 / len(sizes), len(sizes) - 1
    if len(set(sizes)) > 1:
        roots = np.linalg.eigvalsh(np.diag(shares) - np.outer(shares, shares))
        bias, dof = roots.sum(), roots.sum() ** 2 / (roots @ roots)
    squares = scipy_stats.chi2.ppf((np.arange(500) + 0.5) / 500, dof) / dof
    widening = Widening.from_cluster_sizes(np.array(sizes))
    assert widening.degrees_of_freedom == pytest.approx(dof)
    actual = (
        widening.variance_ratio * compute_mean_square_quantiles(widening.degrees_of_freedom, 500)
    ) ** -0.5
    np.testing.assert_allclose(actual, (bias * squares) ** -0.5, 1e-4)


def test_normal_replicates_give_marginal_and_joint_t_intervals(boot, random):
    errors, widening = random.normal(size=(200_000, 2)), Widening.from_cluster_sizes(np.ones(6))
    normal = dataclasses.replace(boot, replicates=boot.estimate + errors, widening=widening)
    expected = (6 / 5) ** 0.5 * scipy_stats.t.ppf(0.975, 5)
    np.testing.assert_allclose(normal.interval().high - boot.estimate, expected, 0.015)
    half_width = (normal.interval(simultaneous=True).high - boot.estimate) / (6 / 5) ** 0.5
    joint = scipy_stats.multivariate_t(np.zeros(2), df=5, seed=0).cdf(
        half_width, lower_limit=-half_width
    )
    assert joint == pytest.approx(0.95, abs=0.003)


@pytest.mark.parametrize("simultaneous", [False, True])
def test_p_value_is_the_inverse_of_the_interval(boot, simultaneous):
    for end in boot.interval(0.9, simultaneous=simultaneous):
        np.testing.assert_allclose(boot.p_value(end, simultaneous=simultaneous), 0.1, 1e-6)


def test_only_the_default_is_widened_and_only_for_few_clusters(boot):
    assert boot.default_method == "widened" and "3.8 degrees of freedom" in str(boot.summary())
    expected = np.quantile(boot.replicates, [0.025, 0.975], axis=0)
    np.testing.assert_allclose(boot.interval(method="percentile"), expected)
    low, high = boot.interval()
    np.testing.assert_allclose(boot.map(np.negative).interval(), [-high, -low])
    many = jboot.bootstrap(0, stats.mean, np.arange(120.0), 99, schemes.Cluster(np.arange(120)))
    assert many.default_method == "bca"
    with pytest.raises(ValueError, match="needs clusters"):
        jboot.bootstrap(0, stats.mean, np.arange(120.0), 99).interval(method="widened")


def test_batch_of_results_is_widened_per_member(boot):
    stack = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), boot)
    np.testing.assert_allclose(np.array(stack.interval())[:, 1], boot.interval())


@pytest.mark.slow
@pytest.mark.parametrize("labels", [EQUAL, HALF], ids=["equal", "half"])
def test_six_clusters_cover(labels, random):
    def statistic(data, weights):
        x, y = (data - (weights @ data)[None]).T
        return jnp.stack([weights @ data[:, 0], weights @ (x * y) / (weights @ x**2)])

    def compute_interval(key, data):
        boot = jboot.bootstrap(key, statistic, data, 999, schemes.Cluster(labels), weighted=True)
        return boot.interval()

    samples = np.stack([draw_clustered(labels, random) for _ in range(1000)])
    low, high = jax.jit(jax.vmap(compute_interval))(
        jax.random.split(jax.random.key(0), 1000), samples
    )
    hits = np.mean((low < 0) & (high > 0), axis=0)
    assert (hits > 0.92).all() and (hits < 0.99).all()
