"""Times one Python contender: python contenders.py NAME DATA ROWS RESULT [OPTION ...].

Each contender imports what it needs and returns the call to time.
"""

import functools
import json
import sys
import time
from pathlib import Path

import numpy as np

AT = (np.arange(300) + 0.5) / 300


def jboot_fit(data, estimator):
    import jboot

    return lambda seed: getattr(jboot, estimator)(seed, data[:, 1:], data[:, 0]).coef


def jboot_fit_bootstrap(data, estimator):
    import jboot

    return lambda seed: (
        getattr(jboot, estimator)(seed, data[:, 1:], data[:, 0]).bootstrap(seed).interval(0.9)
    )


def jboot_curve(data):
    import jboot

    return lambda _: jboot.kernel_regression(data[:, 0], data[:, 1:]).predict(AT).T


def statsmodels_curve(data):
    from statsmodels.nonparametric.kernel_regression import KernelReg

    return lambda _: KernelReg(data[:, 1], data[:, 0], "c").fit(AT)[0]


def jboot_kim(data, criterion):
    import jboot

    def study(seed):
        selector = jboot.bandwidth.Bootstrap(None if criterion == "exact" else seed)
        return jboot.kernel_regression(data[:, 0], data[:, 1:], selector, degree=0).fitted.T

    return study


def numpy_kim(data):
    """Kim's method at B = 100, on the same 32 bandwidths, with the smoother matrices built once."""
    x, curves, n = data[:, 0], data[:, 1:], len(data)
    grid = np.geomspace(1.2 * (x[1] - x[0]), np.ptp(x), 32)

    def study(seed):
        smoothers = np.maximum(1 - ((x[:, None] - x) / grid[:, None, None]) ** 2, 0)
        smoothers /= smoothers.sum(axis=2, keepdims=True)
        stack = smoothers.reshape(-1, n)
        fits = (stack @ curves).reshape(len(grid), n, -1)
        own = np.diagonal(smoothers, axis1=1, axis2=2)[..., None]
        pilots = (((curves - fits) / (1 - own)) ** 2).mean(axis=1).argmin(axis=0)
        rows, fitted = np.random.default_rng(seed).integers(0, n, (n, 100)), []
        for j, best in enumerate(pilots):
            pilot = fits[best, :, j]
            residuals = curves[:, j] - pilot
            errors = (stack @ (pilot[:, None] + (residuals - residuals.mean())[rows])).reshape(
                len(grid), n, -1
            )
            errors -= pilot[:, None]
            fitted.append(
                fits[np.einsum("hib,hib->hi", errors, errors).argmin(axis=0), np.arange(n), j]
            )
        return fitted

    return study


def correlation(x, y, axis=-1):
    x, y = x - x.mean(axis, keepdims=True), y - y.mean(axis, keepdims=True)
    return (x * y).sum(axis) / ((x * x).sum(axis) * (y * y).sum(axis)) ** 0.5


def jboot_statistic(data, name, method):
    import jboot

    statistic = {
        "correlation": lambda pair: correlation(*pair),
        "quantile": functools.partial(jboot.stats.quantile, q=0.8),
    }.get(name) or getattr(jboot.stats, name)
    sample = tuple(data.T) if name == "correlation" else data[:, 0]
    return lambda seed: jboot.bootstrap(seed, statistic, sample, 9999).interval(0.9, method)


def scipy_statistic(data, name, method, batches):
    from scipy import stats

    statistic = {
        "correlation": correlation,
        "quantile": lambda x, axis: np.quantile(x, 0.8, axis),
        "trimmed_mean": lambda x, axis: stats.trim_mean(x, 0.1, axis),
    }.get(name) or getattr(np, name)
    samples = tuple(np.ascontiguousarray(data.T[: 1 + (name == "correlation")]))
    batch = None if batches == "default" else max(1, 100_000 // len(data))
    options = {"paired": True, "confidence_level": 0.9, "method": method, "batch": batch}
    return lambda seed: stats.bootstrap(samples, statistic, rng=seed, **options).confidence_interval


def jboot_blocks(data, kind):
    import jboot

    scheme = getattr(jboot.schemes, kind)(12)
    return lambda seed: jboot.bootstrap(seed, jboot.stats.mean, data[:, 0], 9999, scheme).interval(
        0.9, "percentile"
    )


def arch_blocks(data, kind):
    from arch import bootstrap

    sampler = getattr(bootstrap, f"{kind}Bootstrap")
    return lambda seed: sampler(12, data[:, 0].copy(), seed=seed).conf_int(
        np.mean, 9999, "percentile", 0.9
    )


if __name__ == "__main__":
    name, data_path, rows, result_path, *options = sys.argv[1:]
    try:
        call = globals()[name](np.fromfile(data_path).reshape(-1, int(rows)).T.copy(), *options)
    except ModuleNotFoundError:
        sys.exit(3)
    times = []
    while sum(times) < 20 and (len(times) < 2 or (len(times) < 31 and sum(times[1:]) < 1)):
        began = time.perf_counter()
        answer = np.ravel(call(len(times)))
        times.append(time.perf_counter() - began)
    Path(result_path).write_text(json.dumps({"times": times, "answer": answer.tolist()}))
