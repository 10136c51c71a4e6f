"""Error and 95% coverage of the default curve on tied, discrete, dependent and unequal data."""

import argparse

import numpy as np
from scipy import signal, stats

import jboot
from jboot.schemes import Cluster, Stationary

N, CURVES = 200, 30
AT = np.linspace(0.02, 0.98, 49)
LEVELS, MEANS = np.linspace(0, 1, 7), np.array([100, 102, 101, 103, 110, 60, 50])
random = np.random.default_rng(4)


def wave(x):
    return np.sin(6 * x)


def normal(rows=N):
    return random.normal(size=(rows, CURVES))


def serial(rho):
    return signal.lfilter([(1 - rho**2) ** 0.5], [1, -rho], normal(N + 50), axis=0)[50:]


def around_wave(noise, rows=lambda: np.arange(N), x=lambda: np.sort(random.random(N)), scheme=None):
    """A case: a function that draws (x, y), the truth, where to look, and the scheme."""

    def draw():
        design, chosen = x(), rows()
        return design[chosen], (wave(design)[:, None] + 0.3 * noise(design))[chosen]

    return draw, wave, AT, scheme


def discrete(law, mean):
    def draw():
        x = random.random(N)
        return x, law(np.tile(mean(x)[:, None], CURVES))

    return draw, mean, AT, None


def subjects(count, slope=0):
    labels = np.arange(N) % count
    return around_wave(
        lambda x: normal(count)[labels] * (1 + slope * (x[:, None] - 1)) + 0.7 * normal(),
        scheme=Cluster(labels),
    )


def bernoulli(mean):
    return random.binomial(1, mean)


def overdispersed(mean):
    return random.poisson(mean * random.exponential(size=mean.shape))


CASES = {
    "distinct rows": around_wave(lambda x: normal()),
    "each of them twice": around_wave(lambda x: normal(), lambda: np.tile(np.arange(N), 2)),
    "drawn with replacement": around_wave(lambda x: normal(), lambda: random.integers(0, N, N)),
    "x rounded to 21 values": around_wave(
        lambda x: normal(), x=lambda: random.integers(0, 21, N) / 20
    ),
    "7 levels with a drop, σ = 3": (
        lambda: (LEVELS.repeat(70), MEANS.repeat(70)[:, None] + 3 * normal(490)),
        lambda x: MEANS,
        LEVELS,
        None,
    ),
    "0/1, p = 0.01": discrete(bernoulli, lambda x: 0.01 + 0 * x),
    "0/1, p from 0.01 to 0.92": discrete(bernoulli, lambda x: 1 / (1 + np.exp(4.6 - 7 * x))),
    "Poisson, mean from 0.02 to 20": discrete(random.poisson, lambda x: np.exp(7 * x - 4)),
    "geometric counts": discrete(overdispersed, lambda x: np.exp(1 + wave(x))),
    "AR(1) at 0.7, no scheme": around_wave(lambda x: serial(0.7)),
    "AR(1) at 0.7, blocks": around_wave(lambda x: serial(0.7), scheme=Stationary()),
    "AR(1) at 0.9, blocks": around_wave(lambda x: serial(0.9), scheme=Stationary()),
    "AR(1) at 0.85 plus noise, blocks": around_wave(
        lambda x: 0.7 * (serial(0.85) + normal()), scheme=Stationary()
    ),
    "AR(1) at 0.7, 10 clusters of time": around_wave(
        lambda x: serial(0.7), scheme=Cluster(np.arange(N) // 20)
    ),
    "independent, blocks": around_wave(lambda x: normal(), scheme=Stationary()),
    "5 subjects, clusters": subjects(5),
    "20 subjects, clusters": subjects(20),
    "20 subjects with slopes, clusters": subjects(20, 2),
}
NOISES = {
    "equal": (lambda x: 0.3 + 0 * x, stats.norm),
    "0.05, then 1 from x = 0.25": (lambda x: np.where(x < 0.25, 0.05, 1), stats.norm),
    "0.05 + x": (lambda x: 0.05 + x, stats.norm),
    "a hump from 0.05 to 1": (lambda x: 0.05 + np.exp(-30 * (x - 0.5) ** 2), stats.norm),
    "t with 3 degrees": (lambda x: 0.2 + 0 * x, stats.t(3)),
    "exponential, 0.1 + 0.4x": (lambda x: 0.1 + 0.4 * x, stats.expon(-1)),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=600)
runs = parser.parse_args().runs
designs = range(runs // CURVES)

print("| data | rms error | band, mean | worst point | simultaneous | width |\n|---|" + "--:|" * 5)
for name, (draw, curve, at, scheme) in CASES.items():
    fits = [jboot.kernel_regression(*draw(), scheme=scheme) for _ in designs]
    found = [
        [fit.predict(at), *fit.band(0, at), *fit.band(key, at, simultaneous=True)]
        for key, fit in enumerate(fits)
    ]
    error, low, high, lowest, highest = np.concatenate(found, axis=-1) - curve(at)[:, None]
    hits, together = (low * high <= 0).mean(axis=1), (lowest * highest <= 0).all(axis=0).mean()
    print(
        f"| {name} | {np.mean(error**2) ** 0.5:.3f} | {hits.mean():.3f} | {hits.min():.2f} | "
        f"{together:.2f} | {np.mean(high - low):.2f} |",
        flush=True,
    )

print("\n| noise, n = 300 | new rows covered | by quarter of x | by point |\n|---|--:|--:|--:|")
for name, (size, law) in NOISES.items():
    shares = []
    for _ in designs:
        x = random.random(300)
        y = wave(x)[:, None] + size(x)[:, None] * law.rvs(size=(300, CURVES), random_state=random)
        ends = np.array(jboot.kernel_regression(x, y).prediction_interval(0, AT))
        shares.append(np.diff(law.cdf((ends - wave(AT)[:, None]) / size(AT)[:, None]), axis=0)[0])
    share = np.mean(shares, axis=(0, 2))
    quarters = [part.mean() for part in np.array_split(share, 4)]
    ranges = " | ".join(f"{min(part):.3f}-{max(part):.3f}" for part in (quarters, share))
    print(f"| {name} | {share.mean():.3f} | {ranges} |", flush=True)

errors = {
    "independent": lambda x: random.normal(size=len(x)),
    "independent, unequal t3": lambda x: (0.3 + x) * random.standard_t(3, len(x)),
} | {
    f"AR(1) at {rho}": lambda x, rho=rho: signal.lfilter([1], [1, -rho], random.normal(size=len(x)))
    for rho in (0.3, 0.7)
}
print("\n| status set | n = 100 | 200 | 1,000 |\n|---|--:|--:|--:|")
for name, noise in errors.items():
    shares = []
    for n in (100, 200, 1000):
        designs = np.sort(random.random((runs, n)))
        bits = np.array(
            [jboot.kernel_regression(x, wave(x) + 0.3 * noise(x)).status for x in designs]
        )
        shares.append(f"{np.mean(bits & jboot.Status.DEPENDENT_ERRORS > 0):.3f}")
    print(f"| {name} | " + " | ".join(shares) + " |", flush=True)
