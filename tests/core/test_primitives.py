import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from jboot._core import batching, distributions, sorting
from jboot._core.arrays import get_padded_size
from jboot._core.linalg import (
    _solve_unrolled,
    invert_cholesky_factor,
    solve_regularized,
    solve_symmetric,
)
from jboot._core.random import draw_integers, draw_multipliers

KEY = jax.random.key(3)


@given(
    arrays(np.float32, 17, elements=st.floats(width=32, allow_nan=False, allow_subnormal=False)),
    st.integers(0, 16),
)
def test_order_statistic_is_the_sorted_entry(values, rank):
    assert jax.jit(sorting.find_order_statistic)(values, rank) == np.sort(values)[rank]


@pytest.mark.parametrize(
    ("rank", "rows"),
    [
        (sorting._rank_by_counting, 64),
        (sorting._rank_by_sorting, 64),
        (sorting._rank_by_sorting, 256),
        (sorting._rank_by_binning, 256),
    ],
)
def test_ranking_methods_assign_equal_weights(rank, rows, random):
    sizes = random.integers(0, 20, (rows, 5)).astype(np.float32) / 10
    sample_weights = random.integers(0, 4, (rows, 5)).astype(np.float32)
    actual = np.asarray(
        rank(lambda before, weight: (before + weight) ** 2 - before**2, sizes, sample_weights)
    )
    for level in np.unique(sizes):  # how tied rows divide their weight is free
        below = sizes <= level
        np.testing.assert_allclose(
            (actual * below).sum(0), (sample_weights * below).sum(0) ** 2, 1e-5
        )


@given(arrays(np.float32, 17, elements=st.floats(width=32, allow_nan=False, allow_subnormal=False)))
def test_integer_key_sort_matches_numpy(values):
    np.testing.assert_array_equal(
        jax.jit(sorting.compute_sort_indices)(values), values.argsort(kind="stable")
    )
    np.testing.assert_array_equal(jax.jit(sorting.sort_values)(values), np.sort(values))


@pytest.mark.parametrize("solve", [solve_regularized, _solve_unrolled])
def test_null_direction_keeps_the_initial_value(solve):
    upper = jnp.array([[40.0], [0], [10], [0], [0], [20]])
    actual = solve(upper, jnp.array([[50.0], [0], [30]]), jnp.array([[0.0], [7], [0]]))
    np.testing.assert_allclose(actual[:, 0], [1, 7, 1], 1e-3)


def test_inverse_cholesky_factor_whitens(random):
    rows = random.normal(size=(40, 7))
    whitener = np.asarray(invert_cholesky_factor(jnp.asarray(rows.T @ rows)))
    np.testing.assert_allclose(whitener @ rows.T @ rows @ whitener.T, np.eye(7), atol=1e-5)


@pytest.mark.parametrize("rows", [32, 4096])
def test_exclusive_cumsum_matches_numpy(rows, random):
    sample_weights = random.integers(0, 9, (rows, 3)).astype(np.float32)
    np.testing.assert_array_equal(
        sorting.compute_exclusive_cumsum(sample_weights),
        sample_weights.cumsum(axis=0) - sample_weights,
    )


def test_solve_matches_numpy_at_a_large_odd_batch(random):
    factors, right = random.normal(size=(32769, 3, 9)), random.normal(size=(32769, 3))
    matrices = factors @ factors.transpose(0, 2, 1)
    solved = jax.jit(solve_symmetric)(matrices.transpose(1, 2, 0), right.T)
    expected = np.linalg.solve(matrices, right[..., None])[..., 0]
    np.testing.assert_allclose(solved.solution.T, expected, rtol=1e-3, atol=1e-4)


def test_singular_system_gives_a_solution_and_a_null_vector(random):
    X = random.normal(size=(10, 2)) @ [[1, 0, 1], [0, 1, 2]]
    gram, right = X.T @ X, X.T @ random.normal(size=10)
    solved = solve_symmetric(jnp.asarray(gram[..., None]), jnp.asarray(right[:, None]))
    null = np.asarray(solved.compute_null_vector()[:, 0])
    np.testing.assert_allclose(gram @ np.asarray(solved.solution[:, 0]), right, atol=1e-4)
    np.testing.assert_allclose(null / null[2], [-1, -2, 1], atol=1e-4)


@pytest.mark.parametrize(("bound", "digits"), [(7, 4), (1000, 4), (2**31 - 1, 2)])
def test_draws_are_uniform_and_those_of_a_block_independent(bound, digits):
    values = np.asarray(draw_integers(KEY, 65_536, bound, digits=digits)).astype(np.int64)
    assert values.min() >= 0 and values.max() < bound
    cells = 7 if bound == 7 else 10
    pairs = (values * cells // bound).reshape(digits, -1)[-2:].T
    assert stats.chisquare(np.bincount((pairs[:, 0] * cells + pairs[:, 1]).ravel())).pvalue > 1e-3


def test_padding_only_adds_draws():
    np.testing.assert_array_equal(draw_integers(KEY, 64, 37)[:37], draw_integers(KEY, 37, 37))


@pytest.mark.parametrize(("name", "third"), [("rademacher", 0), ("mammen", 1), ("webb", 0)])
def test_multipliers_have_the_right_moments(name, third):
    values = np.asarray(draw_multipliers(KEY, 200_000, name))
    np.testing.assert_allclose([np.mean(values**k) for k in (1, 2, 3)], [0, 1, third], atol=0.02)


@pytest.mark.parametrize("batch_size", [1, 4, 7, 50])
def test_batches_trace_once_and_keep_order(batch_size):
    traces = []

    def square_indices(index):
        traces.append(index)
        return index**2

    np.testing.assert_array_equal(
        batching.map_batches(square_indices, 23, 4, batch_size), np.arange(23) ** 2
    )
    assert len(traces) == 1


@given(st.integers(1, 10**8))
def test_padding_wastes_at_most_half(n):
    assert n <= get_padded_size(n) <= max(64, 1.5 * n)
    assert get_padded_size(n) % 32 == 0


@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
def test_t_quantile_matches_scipy(xp):
    dof, levels = np.meshgrid([1, 1.5, 2, 3, 4.7, 10, 100, 1e6], [0.51, 0.9, 0.975, 0.9995])
    actual = distributions.compute_t_quantile(xp.asarray(stats.norm.ppf(levels)), xp.asarray(dof))
    np.testing.assert_allclose(actual, stats.t.ppf(levels, dof), 1e-3)


def test_t_quantile_has_finite_gradients_at_its_bounds():
    compute_gradient = jax.grad(distributions.compute_t_quantile, (0, 1))
    for point in [(0.0, 5.0), (2.0, 0.1), (9.0, 1.0), (2.0, 1e9)]:
        assert np.isfinite(compute_gradient(*point)).all()
