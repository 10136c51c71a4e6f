"""`bootstrap(..., jit=False)` beside `scipy.stats.bootstrap`, with the same Python function."""

import functools
import time

import numpy as np
import pandas as pd
import scipy.stats
from sklearn.metrics import roc_auc_score

import jboot

RESAMPLES = 1999


def spread(x):
    return np.subtract(*np.percentile(x, [75, 25]))


def rank_correlation(x, y):
    return scipy.stats.spearmanr(x, y).statistic


def ratio(frame):
    return frame["x"].mean() / frame["y"].mean()


def jobs(n):
    """For each: a name, the function and its data, and SciPy's form of those."""
    x, y = np.random.default_rng(n).exponential(size=(2, n))
    frame = pd.DataFrame({"x": x, "y": y, "shop": np.resize(["north", "south"], n)})
    for name, function, data in [
        ("`np.median`", np.median, (x,)),
        ("`np.std`", np.std, (x,)),
        ("`scipy.stats.skew`", scipy.stats.skew, (x,)),
        ("`spearmanr`", rank_correlation, (x, y)),
        ("`roc_auc_score`", roc_auc_score, (x > y, x)),
    ]:
        yield name, function, data, function, data
    yield "interquartile range, no `axis`", spread, x, spread, (x,)
    yield "ratio on a frame", ratio, frame, lambda rows: ratio(frame.take(rows)), (np.arange(n),)


def with_jboot(function, data):
    return jboot.bootstrap(0, function, data, RESAMPLES, jit=False).interval()


def with_scipy(function, data, batch):
    options = {"n_resamples": RESAMPLES, "paired": len(data) > 1, "batch": batch, "rng": 0}
    return scipy.stats.bootstrap(data, function, **options).confidence_interval


def seconds(calls):
    """The first time of each call, and its median time; the calls take turns."""
    times = []
    while len(times) < 3 or (len(times) < 16 and np.sum(times) < 3):
        times.append([])
        for call in calls:
            began = time.perf_counter()
            call()
            times[-1].append(time.perf_counter() - began)
    return times[0], np.median(times[1:], axis=0)


if __name__ == "__main__":
    print("| function | n | jboot, first (ms) | jboot (ms) | SciPy (ms) | SciPy / jboot |")
    print("|---|--:|--:|--:|--:|--:|")
    for n in (30, 300, 3000):
        for name, function, data, *for_scipy in jobs(n):
            calls = [functools.partial(with_jboot, function, data)]
            calls += [functools.partial(with_scipy, *for_scipy, b) for b in (None, 65536 // n)]
            first, (own, *peer) = seconds(calls)
            cells = [f"{1e3 * value:,.1f}" for value in (first[0], own, min(peer))]
            print(f"| {name} | {n:,} | {' | '.join(cells)} | {min(peer) / own:.2f} |", flush=True)
