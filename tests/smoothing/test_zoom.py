"""Features that are finer than the cells."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jboot

pytestmark = pytest.mark.slow


def peak(x, centre=0.4, width=0.001):
    return jnp.exp(-0.5 * ((x - centre) / width) ** 2)


@pytest.mark.parametrize("n", [5000, 100_000])
def test_narrow_peaks_keep_their_height(n, random):
    x, centres = random.random(n), np.array([0.25, 0.4, 0.91])
    fit = jboot.kernel_regression(
        x, np.sum([peak(x, c) for c in centres], axis=0) + 0.02 * random.normal(size=n)
    )
    np.testing.assert_allclose(fit.predict(centres), 1, atol=0.05)
    low, high = fit.band(0, centres, 0.999)
    assert ((low < 1) & (high > 1) & (high - low < 0.15)).all()
    assert fit.status == 0 and fit.bandwidth_at(0.4) < 0.004 < fit.bandwidth_at(0.65)


def test_a_fast_wave_is_resolved_everywhere_and_spares_other_curves(random):
    x, at = random.random(5000), np.linspace(0, 1, 2001)
    y = np.stack([np.sin(600 * x), x], axis=1) + 0.2 * random.normal(size=(5000, 2))
    wave, line = jboot.kernel_regression(x, y).predict(at).T
    assert (wave - np.sin(600 * at)).std() < 0.09
    np.testing.assert_allclose(line, jboot.kernel_regression(x, y[:, 1]).predict(at), atol=1e-3)


def test_what_cannot_be_resolved_sets_a_status(random):
    x = random.random(100_000)
    fit = jboot.kernel_regression(x, np.sin(40_000 * x) + 0.01 * random.normal(size=len(x)))
    assert fit.status & jboot.Status.GRID_EDGE


def test_zooming_under_jit_vmap_and_grad(random):
    x = np.sort(random.random(1000))
    y = np.stack([peak(x, width=0.004), x]) + 0.02 * random.normal(size=(2, 1000))
    direction = random.normal(size=1000)

    def height(y):
        return jboot.kernel_regression(x, y).predict(0.4)

    with jax.enable_x64(True):
        values, gradients = jax.jit(jax.vmap(jax.value_and_grad(height)))(y)
        assert jboot.kernel_regression(x, y[0]).curve.rule.table.last > 200
        np.testing.assert_allclose(values, [height(one) for one in y], atol=1e-8)
        slopes = [
            (height(one + 1e-7 * direction) - height(one - 1e-7 * direction)) / 2e-7 for one in y
        ]
        np.testing.assert_allclose(gradients @ direction, slopes, rtol=1e-3)
