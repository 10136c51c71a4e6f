"""Coverage and width of the raw and smooth fits' bootstrap intervals, at nominal 0.90.

python examples/studies/robust_coverage.py [--runs 200] [--part grid|schemes|soft]
"""

import argparse
import itertools

import jax
import jax.numpy as jnp

import jboot
from jboot import schemes

SCENARIOS = ["clean", "mixture", "leverage", "t3", "heteroscedastic"]
GRID = {"data": jnp.arange(len(SCENARIOS))}


def draw(key, n, p, data):
    """All true coefficients are 1. `data` is a traced index, so the scenarios share a program."""
    for_data, for_tails = jax.random.split(key)
    is_scenario = {name: data == index for index, name in enumerate(SCENARIOS)}
    share = 0.2 * is_scenario["mixture"]
    X, y = jboot.datasets.contaminated_regression(for_data, n, p, share, exact=True)
    plane = 1 + X.sum(axis=1)
    y = jnp.where(is_scenario["t3"], plane + jax.random.t(for_tails, 3, (n,)), y)
    y = jnp.where(is_scenario["heteroscedastic"], plane + (y - plane) * jnp.exp(0.4 * X[:, 0]), y)
    moved = jnp.arange(n) < n // 10 * is_scenario["leverage"]  # y stays behind
    return X.at[:, 0].add(jnp.where(moved, 10.0, 0.0)), y


def study(n, p, runs, resamples, intervals):
    """Print a row per scenario. `intervals(key, arguments of lws, resamples)` names its results."""

    def experiment(key, data):
        for_data, for_fit, for_bootstrap = jax.random.split(key, 3)
        return intervals(for_bootstrap, (for_fit, *draw(for_data, n, p, data)), resamples)

    results = jboot.simulate(n + p, experiment, runs, grid=GRID)
    table = jboot.performance(GRID, 1, interval=results, pooled=True)
    table = table.pivot(index="data", columns="component", values=["coverage", "width"])
    print(
        f"\nn = {n}, p = {p}", table.set_axis(SCENARIOS).round(3).to_string(), sep="\n", flush=True
    )


def defaults(key, arguments, resamples):
    pairs = jboot.lws(*arguments).bootstrap(key, resamples)
    return {"percentile": pairs.interval(0.9), "BCa": pairs.interval(0.9, "bca")}


def other_schemes(key, arguments, resamples):
    fit = jboot.lws(*arguments)
    found = {"ABC": fit.bootstrap(key, 2).interval(0.9, "abc")}
    for scheme in (schemes.Residual(), schemes.Wild(), schemes.Linearised()):
        found[type(scheme).__name__.lower()] = fit.bootstrap(key, resamples, scheme).interval(0.9)
    return found


def smooth_fit(key, arguments, resamples):
    soft = jboot.soft_lws(key, *arguments[1:]).bootstrap(key, resamples)
    return {"soft": soft.interval(0.9), "soft BCa": soft.interval(0.9, "bca")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--resamples", type=int, default=400)
    parser.add_argument("--part", choices=("grid", "schemes", "soft"), default="grid")
    parser.add_argument("--n", type=int, nargs="+", default=[30, 100, 1000])
    parser.add_argument("--p", type=int, nargs="+", default=[2, 5])
    options = parser.parse_args()
    intervals = {"grid": defaults, "schemes": other_schemes, "soft": smooth_fit}[options.part]
    for n, p in itertools.product(options.n, options.p):
        study(n, p, options.runs, options.resamples, intervals)
