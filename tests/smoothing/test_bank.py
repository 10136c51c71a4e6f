"""The adaptive fit's candidates, against weighted least squares on the unmerged rows."""

import jax
import numpy as np
import pytest

from jboot.smoothing.adaptive import Layout
from jboot.smoothing.bank import Bank
from jboot.smoothing.interpolation import cubic
from jboot.smoothing.local import AVERAGED, Method
from jboot.smoothing.rows import Sizes
from jboot.smoothing.sample import as_sample


def laid_out(x, y):
    sample, rows, *_ = as_sample(x, y)
    sizes = Sizes.of(len(x), 1, on_grid=False)

    def lay_out(rows):
        rows, _ = rows.sorted()
        return Layout.of(rows, rows.y, np.float32(1), "epanechnikov", sizes)

    return sample, jax.jit(lay_out)(rows)


@jax.jit
def candidates(layout):
    bank = Bank.of(layout.pyramid, Method("epanechnikov", AVERAGED))
    mass = layout.cells.mass[:, None]
    return bank.fits(mass * layout.cells.y), bank.variances(mass), bank.bandwidths


def plain_weights(x, point, bandwidth, degree):
    u = (x - point) / bandwidth
    basis, kernel = np.vander(u, degree + 1, increasing=True), np.maximum(1 - u**2, 0)
    return np.linalg.solve(basis.T * kernel @ basis, basis.T * kernel)[0]


@pytest.mark.parametrize(("n", "tolerance"), [(30, 0.01), (100, 0.15), (60_000, 0.1)])
def test_merging_moves_the_candidates_by_a_fraction_of_a_standard_error(n, tolerance, random):
    x = random.beta(1, 3, n)
    sample, layout = laid_out(x, 4 * x * (1 - x) + 0.3 * random.normal(size=n))
    x, y = sample.x_frame.scaled(sample.x)[:, 0], sample.y_frame.scaled(sample.y)[:, 0]
    fits, variances, bandwidths = map(np.asarray, candidates(layout))
    errors, ratios = [], []
    for node in np.linspace(0.1 * len(fits), 0.7 * len(fits), 12).astype(int):
        for candidate in (7, 9, 11, 16 + 8, 16 + 11, 16 + 15):
            bandwidth, degree = bandwidths[node, candidate % 16], 1 + 2 * (candidate // 16)
            weights = plain_weights(x, float(layout.nodes[node]), bandwidth, degree)
            error = 0.3 / sample.y_frame.scale[0] * np.linalg.norm(weights)
            errors.append((fits[node, candidate, 0] - weights @ y) / error)
            ratios.append(variances[node, candidate, 0] / (weights @ weights))
    assert np.sqrt(np.mean(np.square(errors))) < tolerance
    assert np.median(ratios) == pytest.approx(1, abs=0.03)


def test_taps_are_the_interpolation(random):
    x = random.exponential(size=100)
    _, layout = laid_out(x, np.sin(x))
    values = random.normal(size=(len(layout.nodes), 2))
    expected = cubic(layout.nodes, values, layout.cells.x[:, 0])
    np.testing.assert_allclose(layout.to_cells(values), expected, atol=1e-4)
    assert layout.to_cells.mass.sum() == pytest.approx(100, rel=1e-5)
