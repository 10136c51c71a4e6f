"""Coverage of the block schemes' default 95% interval on time series, beside arch's."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from arch.bootstrap import StationaryBootstrap, optimal_block_length

import jboot

# The two AR coefficients, the MA one, GARCH's α and β, and the AR coefficient at lag 12.
PROCESSES = {
    "independent": (0, 0, 0, 0, 0, 0),
    "AR(0.5)": (0.5, 0, 0, 0, 0, 0),
    "AR(0.8)": (0.8, 0, 0, 0, 0, 0),
    "AR(0.9)": (0.9, 0, 0, 0, 0, 0),
    "GARCH(0.1, 0.8)": (0, 0, 0, 0.1, 0.8, 0),
    "GARCH(0.05, 0.9)": (0, 0, 0, 0.05, 0.9, 0),
    "GARCH(0.1, 0.85)": (0, 0, 0, 0.1, 0.85, 0),
    "GARCH(0.08, 0.9)": (0, 0, 0, 0.08, 0.9, 0),
    "MA(0.8)": (0, 0, 0.8, 0, 0, 0),
    "AR(1.3, -0.6)": (1.3, -0.6, 0, 0, 0, 0),
    "seasonal AR(0.7)": (0, 0, 0, 0, 0, 0.7),
    "AR(0.5) × seasonal": (0.5, 0, 0, 0, 0, 0.7),
}
RESAMPLES, BURN_IN = 399, 300


def series(key, process, n):
    """Two independent series: x, and y with the slope 0 on it."""
    first, second, ma, alpha, beta, seasonal = process

    def step(state, noise):
        last, earlier, shock, variance = state
        variance = 1 - alpha - beta + alpha * shock**2 + beta * variance
        new = variance**0.5 * noise
        value = first * last + second * earlier + new + ma * shock
        return (value, last, new, variance), value

    noise = jax.random.normal(key, (BURN_IN + n, 2))
    values = jax.lax.scan(step, (*0 * noise[:3], 1 + 0 * noise[0]), noise)[1]
    years = values[len(values) % 12 :].reshape(-1, 12, 2)
    years = jax.lax.scan(lambda last, new: (seasonal * last + new,) * 2, 0 * years[0], years)[1]
    return tuple(years.reshape(-1, 2)[-n:].T)


def slope(x, y):
    centred = x - x.mean()
    return centred @ y / (centred @ centred)


def autocorrelation(x, _):
    centred = x - x.mean()
    return centred[1:] @ centred[:-1] / (centred @ centred)


STATISTICS = {
    "mean": lambda x, _: x.mean(),
    "variance": lambda x, _: x.var(),
    "autocorrelation": autocorrelation,
    "median": lambda x, _: jboot.stats.median(x),
    "0.9 quantile": lambda x, _: jboot.stats.quantile(x, 0.9),
    "slope": slope,
}
FITS = {"raw slope": lambda fit: fit, "reweighted slope": lambda fit: fit.reweighted()}


def all_statistics(x, y):
    return np.array([statistic(x, y) for statistic in STATISTICS.values()])


def with_arch(x, y):
    length = max(optimal_block_length(x)["stationary"].iloc[0], 1)
    boot = StationaryBootstrap(length, x, y, seed=0)
    return [
        boot.conf_int(all_statistics, RESAMPLES, m, reuse=m != "basic")
        for m in ("basic", "percentile")
    ]


def main(n, runs, scheme, arch_runs, fits):
    def experiment(key, process):
        for_data, key = jax.random.split(key)
        data, blocks = series(for_data, process, n), getattr(jboot.schemes, scheme)()
        if fits:
            fit = jboot.lws(key, *data)
            boots = [stage(fit).bootstrap(key, RESAMPLES, blocks) for stage in FITS.values()]
            return data, [[end[1] for end in (b.estimate, *b.interval())] for b in boots]
        boots = [jboot.bootstrap(key, f, data, RESAMPLES, blocks) for f in STATISTICS.values()]
        return data, [[boot.estimate, *boot.interval()] for boot in boots]

    grid = {"process": jnp.array(list(PROCESSES.values()), float)}
    long = jboot.simulate(1, lambda key, process: series(key, process, 20_000), 200, grid=grid)
    data, found = jboot.simulate(0, experiment, runs, grid=grid)
    names = list(FITS if fits else STATISTICS)
    print("| series |", " | ".join(names), "|\n|---|" + "--:|" * len(names))
    for row, name in enumerate(PROCESSES):
        truth = all_statistics(*(part[row].ravel().astype(float) for part in long))
        truth = np.zeros(len(names)) if fits else truth
        estimate, low, high = np.array(found)[:, :, row].transpose(1, 2, 0)
        hits = ((low <= truth) & (truth <= high)).mean(axis=0)
        ideal = np.ptp(np.quantile(estimate, [0.025, 0.975], axis=0), axis=0)
        cells = [
            f"{a:.3f} / {b:.2f}"
            for a, b in zip(hits, np.median(high - low, 0) / ideal, strict=True)
        ]
        if arch_runs:
            ends = np.array([with_arch(data[0][row, i], data[1][row, i]) for i in range(arch_runs)])
            best = ((ends[:, :, 0] <= truth) & (truth <= ends[:, :, 1])).mean(axis=0).max(axis=0)
            cells = [f"{cell} ({peer:.2f})" for cell, peer in zip(cells, best, strict=True)]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=200)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--scheme", default="Stationary")
    parser.add_argument("--arch-runs", type=int, default=400)
    parser.add_argument("--fits", action="store_true", help="LWS slopes; pass --arch-runs 0")
    main(**vars(parser.parse_args()))
