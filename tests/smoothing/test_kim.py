"""Against a plain transcription of Kim's paper."""

import jax.numpy as jnp
import numpy as np
import pytest

import jboot
from jboot import Status, bandwidth

X = (np.arange(100) + 0.5) / 100
Y = jboot.datasets.bimodal(X) + 0.8 * np.random.default_rng(0).normal(size=100)


def kernel(x, h):
    return 0.75 * np.maximum(1 - ((x[:, None] - x) / h) ** 2, 0)


def smoother(x, h):
    return kernel(x, h) / kernel(x, h).sum(axis=1, keepdims=True)


def leave_one_out(x, y, h):
    others = kernel(x, h) * (1 - np.eye(len(x)))
    return np.mean((y - others @ y / others.sum(axis=1)) ** 2)


def kim(selector, y=Y, x=X):
    return jboot.kernel_regression(x, y, selector, degree=0)


@pytest.mark.parametrize("x", [X, np.random.default_rng(1).permutation(X.round(2) // 0.04)])
def test_every_step_of_the_method(x):
    fit = kim(bandwidth.Bootstrap(3, n_resamples=100), x=x)
    grid = fit.selection.grid
    pilot_bandwidth = grid[np.argmin([leave_one_out(x, Y, h) for h in grid])]
    assert fit.selection.pilot_bandwidth == pytest.approx(pilot_bandwidth)

    pilot = smoother(x, pilot_bandwidth) @ Y
    residuals = Y - pilot - np.mean(Y - pilot)
    rows = jboot.bootstrap(3, jnp.asarray, np.arange(100), 100).replicates.astype(int)
    order = np.lexsort((Y, x))  # draws follow the sorted rows
    rows = order[rows][:, order.argsort()]
    bmse = np.array(
        [np.mean(((pilot + residuals[rows]) @ smoother(x, h).T - pilot) ** 2, axis=0) for h in grid]
    )
    np.testing.assert_allclose(fit.selection.criterion, bmse, 1e-3)

    chosen = grid[bmse.argmin(axis=0)]
    np.testing.assert_allclose(fit.bandwidth_at(x), chosen, 1e-4)
    expected = [smoother(x, h)[i] @ Y for i, h in enumerate(chosen)]
    np.testing.assert_allclose([fit.fitted, fit.predict(x)], [expected, expected], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("wild", [False, True])
def test_sampled_criterion_tends_to_the_exact_one(wild):
    exact = kim(bandwidth.Bootstrap(wild=wild)).selection
    pilot = smoother(X, exact.pilot_bandwidth) @ Y
    variance = (Y - pilot) ** 2 if wild else np.full(100, np.var(Y - pilot))
    formula = [
        (smoother(X, h) @ pilot - pilot) ** 2 + smoother(X, h) ** 2 @ variance for h in exact.grid
    ]
    np.testing.assert_allclose(exact.criterion, formula, 1e-3)
    errors = [
        np.abs(kim(bandwidth.Bootstrap(0, count, wild)).selection.criterion / formula - 1).mean()
        for count in (100, 6400)
    ]
    assert errors[1] < min(0.02, errors[0] / 4)


@pytest.mark.slow
def test_many_curves_equal_single_calls(random):
    curves, selector = Y[:, None] + random.normal(size=(100, 33)), bandwidth.Bootstrap(3, 100)
    together, alone = kim(selector, curves), kim(selector, curves[:, 7])
    np.testing.assert_allclose(
        together.selection.criterion[..., 7], alone.selection.criterion, 1e-3
    )
    np.testing.assert_allclose(together.predict([0.2, 0.6])[:, 7], alone.predict([0.2, 0.6]), 1e-4)


def test_global_criteria():
    selection = kim(bandwidth.CrossValidation()).selection
    np.testing.assert_allclose(
        selection.criterion, [leave_one_out(X, Y, h) for h in selection.grid], 1e-4
    )
    selection = kim(bandwidth.AICc()).selection
    matrices = [smoother(X, h) for h in selection.grid]
    aicc = [
        np.log(np.mean((Y - L @ Y) ** 2)) + 1 + 2 * (L.trace() + 1) / (98 - L.trace())
        for L in matrices
    ]
    np.testing.assert_allclose(selection.criterion, aicc, 1e-4)


@pytest.mark.slow
def test_plug_in_approaches_the_asymptotic_optimum(random):
    x = np.linspace(0, 1, 5000)
    fit = jboot.kernel_regression(
        x, np.sin(4 * np.pi * x) + 0.3 * random.normal(size=5000), bandwidth.PlugIn()
    )
    assert fit.bandwidth_at(0.5) == pytest.approx(
        (15 * 0.09 / (5000 * (4 * np.pi) ** 4 / 2)) ** 0.2, 0.08
    )


def test_an_optimum_on_the_edge_is_reported():
    assert kim(bandwidth.CrossValidation(), (-1.0) ** np.arange(100)).status == Status.GRID_EDGE


def test_priestley_chao():
    fit = jboot.kernel_regression(X, Y, 0.07, estimator="priestley-chao")
    np.testing.assert_allclose(fit.fitted, kernel(X, 0.07) @ Y / (100 * 0.07), atol=1e-4)
