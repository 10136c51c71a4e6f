"""Time the main jobs on the default device, and check its results against the CPU's."""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import first_and_warm

import jboot
from jboot.datasets import contaminated_regression

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["calls", "studies", "large", "bootstraps"])
parts = parser.parse_args().parts
random, AT = np.random.default_rng(0), np.linspace(0, 1, 300)


def report(name, call, other=""):
    first, warm = first_and_warm(call)
    print(f"| {name} | {first:.1f} | {1e3 * warm:,.1f} | {other and other()} |", flush=True)


def calls():
    """Single calls on NumPy data, with their relative difference from the CPU's results."""
    x = random.random(10_000)
    y = np.sin(12 * x) + 0.3 * random.normal(size=len(x))
    data = jax.device_get(contaminated_regression(0, 100, 5))
    jobs = {  # the call, and the difference that rounding may explain
        "LWS fit and bootstrap, n=100, B=1,000": (
            lambda: jboot.lws(0, *data).bootstrap(0).standard_error,
            3e-2,
        ),
        "smooth LWS fit, n=100": (lambda: jboot.soft_lws(0, *data).coef, 1e-3),
        "adaptive curve, n=10,000": (lambda: jboot.kernel_regression(x, y).predict(AT), 1e-3),
        "its band": (lambda: np.ptp(jboot.kernel_regression(x, y).band(0, AT), axis=0), 1e-2),
    }
    for name, (call, tolerance) in jobs.items():

        def difference(call=call, tolerance=tolerance, name=name):
            with jax.default_device(jax.devices("cpu")[0]):
                expected = call()
            found = np.abs(call() - expected).max() / np.abs(expected).max()
            if not found <= tolerance:
                sys.exit(f"{name} differs from the CPU's result by {found:.1e}")
            return f"{found:.0e} from the CPU's result"

        report(name, call, difference)


def fit(key):
    return jboot.lws(key, *contaminated_regression(jax.random.fold_in(key, 1), 100, 5, 0.2))


def fit_and_interval(key):
    return fit(key).bootstrap(jax.random.fold_in(key, 2), 1000).interval(0.9, "percentile")


def curve(key):
    for_x, for_y = jax.random.split(key)
    x = jax.random.uniform(for_x, (200,))
    y = jnp.sin(12 * x) + 0.3 * jax.random.normal(for_y, (200,))
    return jboot.kernel_regression(x, y).predict(jnp.linspace(0.1, 0.9, 50))


def interval_of(statistic, method):
    def experiment(key):
        for_data, for_bootstrap = jax.random.split(key)
        sample = jax.random.exponential(for_data, (100,))
        return jboot.bootstrap(for_bootstrap, statistic, sample, 999).interval(0.9, method)

    return experiment


def studies():
    jobs = {
        "half of Table 3: 1,000 × (LWS fit + 1,000 resamples)": (fit_and_interval, 1000),
        "20,000 LWS fits, n=100": (lambda key: fit(key).coef, 20_000),
        "20,000 adaptive curves, n=200": (curve, 20_000),
        "100,000 BCa intervals of a mean": (interval_of(jboot.stats.mean, "bca"), 100_000),
        "20,000 intervals of a median": (interval_of(jboot.stats.median, "percentile"), 20_000),
    }
    for name, job in jobs.items():
        report(name, lambda job=job: jboot.simulate(0, *job))


def large():
    X = random.normal(size=(1_000_000, 4))
    y = np.where(np.arange(len(X)) % 5, 1, -1) * (1 + X.sum(axis=1)) + random.normal(size=len(X))
    on_device = jnp.asarray(X), jnp.asarray(y)
    report("`lts`, n=1,000,000, p=5, from NumPy", lambda: jboot.lts(0, X, y).coef)
    report("the same from device arrays", lambda: jboot.lts(0, *on_device).coef)
    gradient = jax.jit(jax.grad(lambda residuals: jboot.lws_loss(residuals, temperature=0.1)))
    residuals = on_device[1][:65536]
    report("gradient of the smooth `lws_loss`, n=65,536", lambda: gradient(residuals))


def correlation(pairs):
    x, y = (column - column.mean() for column in pairs)
    return (x * y).sum() / jnp.sqrt((x * x).sum() * (y * y).sum())


def bootstraps():
    """On device arrays, beside the jitted `vmap` that a user would write."""
    jobs = {
        "mean, n=1,000,000, B=1,000": (jnp.mean, random.normal(size=1_000_000), 1000),
        "median, n=100,000, B=1,000": (jnp.median, random.normal(size=100_000), 1000),
        "own correlation, n=10,000, B=9,999": (
            correlation,
            tuple(random.normal(size=(2, 10_000))),
            9999,
        ),
    }
    for name, (statistic, data, count) in jobs.items():
        data = jax.tree.map(jnp.asarray, data)
        n, keys = len(jax.tree.leaves(data)[0]), jax.random.split(jax.random.key(0), count)

        def one(key, data, statistic=statistic, n=n):
            rows = jax.random.randint(key, (n,), 0, n)
            return statistic(jax.tree.map(lambda leaf: leaf[rows], data))

        plain = jax.jit(jax.vmap(one, (0, None)))
        _, warm = first_and_warm(lambda plain=plain, given=(keys, data): plain(*given))
        report(
            name,
            lambda job=(statistic, data, count): jboot.bootstrap(0, *job).replicates,
            lambda warm=warm: f"plain `vmap`: {1e3 * warm:,.1f} ms",
        )


print(f"device: {jax.devices()[0].device_kind}; JAX {jax.__version__}")
print("| job | first call (s) | warm (ms) | beside |\n|---|--:|--:|---|")
for part in parts:
    {"calls": calls, "studies": studies, "large": large, "bootstraps": bootstraps}[part]()
