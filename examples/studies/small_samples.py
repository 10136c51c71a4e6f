"""Coverage of 95% intervals in small, skewed samples, beside SciPy's BCa on the same data."""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import jboot

RESAMPLES, METHODS = 999, ("bca", "studentized", "calibrated")


def mean(x, _, axis=-1):
    return x.mean(axis)


def ratio(x, y, axis=-1):
    return x.mean(axis) / y.mean(axis)


def correlation(x, y, axis=-1):
    x, y = (part - part.mean(axis, keepdims=True) for part in (x, y))
    return (x * y).sum(axis) / ((x * x).sum(axis) * (y * y).sum(axis)) ** 0.5


def exponential(key, n):
    return tuple(jax.random.exponential(key, (2, n)))


def normal(key, n):
    x, noise = jax.random.normal(key, (2, n))
    return x, 0.6 * x + 0.8 * noise


def lognormal(key, n):
    return tuple(map(jnp.exp, normal(key, n)))


CASES = {
    "mean, normal": (mean, normal, 0),
    "mean, exponential": (mean, exponential, 1),
    "mean, lognormal": (mean, lognormal, np.e**0.5),
    "ratio, exponential": (ratio, exponential, 1),
    "correlation, normal": (correlation, normal, 0.6),
    "correlation, lognormal": (correlation, lognormal, np.expm1(0.6) / np.expm1(1)),
}


def experiment(key, case, n):
    statistic, draw, truth = CASES[case]
    for_data, key = jax.random.split(key)
    data = draw(for_data, n)
    boot = jboot.bootstrap(key, statistic, data, RESAMPLES)
    padded = jnp.pad(jnp.stack(data), ((0, 0), (0, 50 - n)))
    return padded, jnp.array([boot.interval(0.95, method) for method in METHODS])


def with_scipy(data, statistic):
    with warnings.catch_warnings(action="ignore"):
        found = scipy.stats.bootstrap(data, statistic, paired=True, n_resamples=RESAMPLES, rng=0)
    return [found.confidence_interval]


if __name__ == "__main__":
    grid = {"case": list(CASES), "n": [10, 20, 50]}
    data, ends = jboot.simulate(
        0, experiment, int(sys.argv[1]) if sys.argv[1:] else 1000, grid=grid
    )
    print("| statistic, data | n | SciPy's BCa |", " | ".join(METHODS), "|\n|---|" + "--:|" * 5)
    for i, j in np.ndindex(data.shape[:2]):
        (statistic, _, truth), n = CASES[grid["case"][i]], grid["n"][j]
        peer = [with_scipy(tuple(both[:, :n].astype(float)), statistic) for both in data[i, j]]
        low, high = np.concatenate([peer, ends[i, j]], axis=1).T
        hits, widths = ((low <= truth) & (truth <= high)).mean(1), np.nanmedian(high - low, 1)
        cells = [f"{a:.3f} / {b:.2f}" for a, b in zip(hits, widths, strict=True)]
        print(f"| {grid['case'][i]} | {n} |", " | ".join(cells), "|", flush=True)
