"""Every public feature on NumPy data, small and large: python features.py [WORD ...].

A feature that works on a fit is timed without that fit.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from timing import first_and_warm

import jboot
from jboot import bandwidth, schemes, stats

SIZES = (157, 23_456)
AT = np.linspace(0.05, 0.95, 50)


def correlation(x, y):
    x, y = x - x.mean(), y - y.mean()
    return (x * y).sum() / ((x * x).sum() * (y * y).sum()) ** 0.5


def features(n):
    """Each name with its call, and with what must exist before it is timed."""
    random = np.random.default_rng(n)
    X, group = random.random((n, 3)), random.integers(0, 23, n)
    x, noise = X[:, 0], random.normal(size=n)
    y, wave = X.sum(axis=1) + noise + 8 * (group == 0), np.sin(7 * x) + 0.3 * noise
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y, f=[f"f{g % 4}" for g in group])
    raw = functools.cache(lambda: jboot.lws(0, X, y))
    fit = functools.cache(lambda: raw().reweighted())
    curve = functools.cache(lambda: jboot.kernel_regression(x, wave))
    boot = functools.cache(lambda: jboot.bootstrap(0, correlation, (x, y)))

    def resampled(statistic, data, **options):
        return lambda: jboot.bootstrap(0, statistic, data, **options).interval(), None

    def smoothed(*arguments, **options):
        return lambda: jboot.kernel_regression(x, wave, *arguments, **options).predict(AT), None

    def experiment(key, shift):
        return stats.median(shift + jax.random.normal(key, (n,)))

    return {
        "bootstrap: median": resampled(stats.median, y),
        "bootstrap: own function": resampled(correlation, (x, y)),
        "bootstrap: on a frame": resampled(lambda d: d["y"].mean() / d["a"].mean(), frame),
        "bootstrap: `jit=False`": resampled(np.median, y, jit=False),
        "bootstrap: `Cluster`": resampled(stats.mean, y, scheme=schemes.Cluster(group)),
        "bootstrap: `Stratified`": resampled(stats.mean, y, scheme=schemes.Stratified(group)),
        "bootstrap: `Stationary`": resampled(stats.mean, y, scheme=schemes.Stationary()),
        "bootstrap: `Bayesian`": resampled(stats.mean, y, scheme=schemes.Bayesian()),
        "bootstrap: `map`": (lambda: boot().map(np.arctanh).interval(), boot),
        "simulate: 3 cells of 200 runs": (
            lambda: jboot.simulate(0, experiment, 200, grid={"shift": jnp.arange(3.0)}),
            None,
        ),
        "robust: `lws`": (lambda: jboot.lws(0, X, y).coef, None),
        "robust: formula": (lambda: jboot.formula.lws(0, "y ~ a + f", frame).coef, None),
        "robust: `soft_lws`": (lambda: jboot.soft_lws(0, X, y).coef, raw),
        "robust: `trimming_path`": (lambda: jboot.trimming_path(0, X, y).coef, None),
        "robust: raw bootstrap": (lambda: raw().bootstrap(0).interval(), raw),
        "robust: `reweighted`": (lambda: raw().reweighted().coef, raw),
        "robust: `summary`": (lambda: fit().summary().to_frame(), fit),
        "robust: `test`": (lambda: fit().test(0, "x1 = x2").p_value, fit),
        "robust: cluster test": (
            lambda: fit().test(0, "x1", scheme=schemes.Cluster(group)).p_value,
            fit,
        ),
        "robust: `prediction_interval`": (lambda: fit().prediction_interval(0, X[:50]), fit),
        "robust: `robust_distances`": (lambda: raw().robust_distances(), raw),
        "curve: adaptive, unsorted x": smoothed(),
        "curve: given bandwidth": smoothed(0.1),
        "curve: Kim's selector": smoothed(bandwidth.Bootstrap(0), 0),
        "curve: cross-validation": smoothed(bandwidth.CrossValidation()),
        "curve: `robust=True`": smoothed(robust=True),
        "curve: block scheme": smoothed(scheme=schemes.Stationary()),
        "curve: two regressors": (
            lambda: jboot.kernel_regression(X[:, :2], wave).predict(X[:50, :2]),
            None,
        ),
        "curve: derivative": (lambda: curve().predict(AT, 1), curve),
        "curve: `band`": (lambda: curve().band(0, AT), curve),
        "curve: simultaneous band": (lambda: curve().band(0, AT, simultaneous=True), curve),
        "curve: `prediction_interval`": (lambda: curve().prediction_interval(0, AT), curve),
    }


jax.devices()
by_size = [features(n) for n in SIZES]
print("| first call (s) / warm (ms) | " + " | ".join(f"n = {n:,}" for n in SIZES) + " |")
print("|---|" + "--:|" * len(SIZES))
for name in by_size[0]:
    if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
        continue
    cells = []
    for call, needed in (calls[name] for calls in by_size):
        if needed:
            needed()
        first, warm = first_and_warm(call, 7)
        cells.append(f"{first:.1f} / {1e3 * warm:,.1f}")
    print(f"| {name} | " + " | ".join(cells) + " |", flush=True)
