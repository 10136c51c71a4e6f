"""Fit the small-sample correction of the raw LWS scale, and show what is left of the bias."""

import itertools

import numpy as np
from scipy.optimize import least_squares

import jboot
from jboot._robust.weights import (
    CORRECTION_EXPONENTS,
    compute_expected_objective,
    compute_log_correction,
    compute_overfit_features,
)

WEIGHTS = [None, (0, 0, 0.75), (0, 0, 0.9), (1, 1, 0.7), (1, 1, 1), (1, 4, 0.8), (1, 1, 0.5)]
random = np.random.default_rng(0)
cases = []
for n, p, weights in itertools.product((20, 30, 60, 120, 500), (1, 2, 5, 10), WEIGHTS):
    if n < 6 * p:
        continue
    roots = []
    for run in range(max(24, 8000 // n)):
        X, y = random.normal(size=(n, p - 1)), random.normal(size=n)
        if weights is None:
            fit = jboot.lts(run, X, y, n_starts=256)
        else:
            fit = jboot.lws(run, X, y, jboot.RankWeights(*weights), n_starts=256)
        table = fit._solution.table
        roots.append(np.sqrt(fit.objective / compute_expected_objective(table, n)))
    cases.append((n, np.mean(roots), *compute_overfit_features(table, n, p)))

n, uncorrected, *logs = np.array(cases).T


def log_bias(constants):
    return np.log(uncorrected) + compute_log_correction(np.array(logs), constants) / 2


print("fitted constants:", least_squares(log_bias, CORRECTION_EXPONENTS).x.round(3))
print(f"{'n':>5} {'mean scale, uncorrected':>26} {'with the constants in use':>28}")
for size in np.unique(n):
    before, after = uncorrected[n == size], np.exp(log_bias(CORRECTION_EXPONENTS))[n == size]
    print(
        f"{size:5.0f} {before.min():18.2f} to {before.max():.2f} "
        f"{after.min():20.2f} to {after.max():.2f}"
    )
