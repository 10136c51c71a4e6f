import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jboot
from jboot import RankWeights
from jboot._robust.soft import compute_soft_weights
from jboot._robust.weights import RankTable, compute_expected_objective


def solve_weights_by_root_finding(squares, sample_weights, profile, width):
    """The definition: one Laplace-smoothed threshold for each trimming level."""
    weights = profile[-1] * sample_weights
    for kept, drop in enumerate(-np.diff(profile), start=1):

        def shares(threshold):
            return sample_weights * stats.laplace.cdf((threshold - squares) / width)

        threshold = optimize.brentq(lambda t, kept=kept: shares(t).sum() - kept, -999, 999)
        weights = weights + drop * shares(threshold)
    return weights


@pytest.mark.parametrize("width", [0.01, 0.3, 10])
def test_soft_weights_match_their_definition(width, random):
    residuals, sample_weights = random.normal(size=12).round(1), np.tile([0.5, 1.5, 0, 2], 3)
    profile = RankWeights(0.8, 2, 1)(np.arange(12) / 11)
    found = jax.jit(compute_soft_weights)(residuals, sample_weights, np.append(profile, 0), width)
    np.testing.assert_allclose(
        found,
        solve_weights_by_root_finding(residuals**2, sample_weights, profile, width),
        atol=2e-5,
    )


def test_loss_is_the_sorted_sum_and_its_smooth_form_tends_to_it(random):
    residuals = np.append(random.normal(size=50), 1e20)
    hard = np.sort(residuals**2)[:35] @ (1 - np.arange(35) / 50)
    losses = [jboot.lws_loss(residuals, RankWeights(), t) for t in (0, 1e-5, 0.03, 0.3)]
    assert losses[:2] == pytest.approx([hard, hard], 1e-5)
    assert hard < losses[2] < losses[3] < 2 * hard
    assert jboot.lws_loss(1e6 * residuals, RankWeights(), 0.3) == pytest.approx(
        1e12 * losses[3], 1e-5
    )


@pytest.mark.slow
def test_soft_fit_solves_its_equations_and_tends_to_lws(mixture):
    X, y = mixture()
    hard = jboot.lws(0, X, y)
    fits = [jboot.soft_lws(0, X, y, temperature=t) for t in (0.3, 0.01, 1e-6)]
    distances = [np.abs(fit.coef - hard.coef).max() for fit in fits]
    assert distances[0] > distances[1] > distances[2] and distances[2] < 1e-4
    for fit in fits:
        assert fit.status == 0
        np.testing.assert_allclose((fit.weights * fit.residuals) @ X, 0, atol=1e-4)


@pytest.mark.slow
def test_second_derivatives(mixture, random):
    X, y = mixture(30, 2)
    direction = random.normal(size=30)

    def slope(step):
        return jboot.soft_lws(
            0, X, y + step * direction, RankWeights(1, 1 + step, 0.7), temperature=0.3 + step
        ).coef[1]

    with jax.enable_x64(True):
        first = jax.jit(jax.grad(slope))
        second = jax.jit(jax.grad(jax.grad(slope)))(0.0)
        assert second == pytest.approx(float(first(1e-6) - first(-1e-6)) / 2e-6, 1e-3)


@pytest.mark.slow
def test_gradient_in_equal_observation_weights_is_the_central_difference(mixture, random):
    X, y = mixture(30, 2)
    direction = random.normal(size=30)

    def slope(step):
        return jboot.lws(0, X, y, weights=1 + step * direction).coef[1]

    assert jax.jit(jax.grad(slope))(jnp.zeros(())) == pytest.approx(
        (slope(1e-6) - slope(-1e-6)) / 2e-6, 1e-2
    )


def compute_reference_loss(losses, temperature):
    profile = np.append(np.ones(8), np.zeros(4))
    variance = (
        np.sort(losses)
        @ profile
        / compute_expected_objective(RankTable.from_profile(profile), 12.0)
    )
    return (
        solve_weights_by_root_finding(losses, np.ones(12), profile, temperature * variance) @ losses
    )


def test_vector_residuals_and_losses_replace_squares(random):
    residuals = np.r_[random.normal(size=(50, 3)), [[1e20, 0, 0]]]
    squares, profile = (residuals**2).sum(axis=1), 1 - np.arange(35) / 50
    for temperature in (0, 0.3):
        expected = jboot.lws_loss(squares**0.5, temperature=temperature)
        assert jboot.lws_loss(residuals, temperature=temperature) == pytest.approx(expected, 1e-5)
        tiny = jboot.lws_loss(losses=1e-60 * squares, temperature=temperature)
        assert 1e60 * tiny == pytest.approx(expected, 1e-5)
    assert jboot.lws_loss(residuals) == pytest.approx(np.sort(squares)[:35] @ profile)
    assert jboot.lws_loss(losses=squares - 3) == pytest.approx(np.sort(squares - 3)[:35] @ profile)
    below = [
        jboot.lws_loss(losses=squares - c, temperature=0.3) + c * profile.sum() for c in (3, 9)
    ]
    assert below[0] == pytest.approx(below[1], 1e-4)
    for wrong in ({}, {"residuals": squares, "losses": squares}, {"losses": residuals}):
        with pytest.raises(ValueError, match="losses"):
            jboot.lws_loss(**wrong)


def test_gradients_are_right_where_a_loss_is_zero(random):
    def loss(temperature=0.5, **given):
        return jboot.lws_loss(**given, rank_weights=RankWeights(0, 0, 0.7), temperature=temperature)

    residuals = random.normal(size=(12, 2)) * (np.arange(12) > 1)[:, None]
    losses = (residuals**2).sum(axis=1)
    above = np.array([compute_reference_loss(losses + 1e-6 * e, 0.5) for e in np.eye(12)])
    slopes = (above - compute_reference_loss(losses, 0.5)) / 1e-6
    gradient = jax.jit(jax.grad(lambda values, t: loss(t, losses=values)))
    for unit in (1e-25, 1, 1e25):
        np.testing.assert_allclose(gradient(unit * losses, 0.5), slopes, atol=1e-4)
    np.testing.assert_allclose(gradient(losses, 0.0), losses < np.sort(losses)[8], atol=1e-6)
    assert gradient(0 * losses, 0.5).sum() == 8
    of_residuals = jax.jit(jax.grad(lambda values: loss(residuals=values)))(residuals)
    np.testing.assert_allclose(of_residuals, 2 * residuals * slopes[:, None], atol=2e-4)


@pytest.mark.slow
def test_a_classifier_learns_through_flipped_labels(random):
    X = np.c_[np.ones(400), random.normal(size=(400, 2))]
    X[:40, 1] += 4
    truth = X[:, 1] > X[:, 2]
    signs = np.where(truth != (np.arange(400) < 60), 1.0, -1.0)

    def error(kept):
        def loss(coef, t):
            losses = jax.nn.softplus(-signs * jnp.dot(X, coef))
            return jboot.lws_loss(losses=losses, rank_weights=RankWeights(0, 0, t), temperature=0.1)

        def step(coef, t):
            return coef - jax.grad(loss)(coef, t) / 400, None

        levels = np.linspace(1, kept, 300).tolist() + [kept] * 300
        coef, _ = jax.lax.scan(step, jnp.zeros(3), jnp.array(levels))
        return np.mean((X @ coef > 0) != truth)

    assert error(1.0) > 0.15 and error(0.85) < 0.05
