"""Time and memory at ten times the usual n, p and B, each in a process capped at 4 GiB."""

import resource
import subprocess
import sys
import time

import numpy as np

CAP = 4 << 30
CASES = [
    (job, *sizes)
    for job, usual in {
        "bootstrap": (10_000, 5, 2000),
        "lts": (10_000, 5, 0),
        "fit.bootstrap": (1000, 5, 1000),
        "kernel_regression": (10_000, 0, 0),
        "band": (1000, 0, 400),
    }.items()
    for sizes in [usual]
    + [(*usual[:k], 10 * size, *usual[k + 1 :]) for k, size in enumerate(usual) if size]
] + [("bootstrap", 100, 5, 10**9), ("fit.bootstrap", 100, 5, 10**9), ("band", 1000, 0, 10**7)]


def measure(job, n, p, resamples):
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    from timing import first_and_warm

    import jboot

    random = np.random.default_rng(0)
    X = random.random((n, max(p, 1)))
    y = np.sin(5 * X[:, 0]) + 0.3 * random.normal(size=n)
    fit = {
        "fit.bootstrap": lambda: jboot.lts(0, X, y),
        "band": lambda: jboot.kernel_regression(X, y),
    }
    fit = fit[job]() if job in fit else None
    call = {
        "bootstrap": lambda: jboot.bootstrap(0, jboot.stats.mean, X, resamples).interval(),
        "lts": lambda: jboot.lts(0, X, y).coef,
        "fit.bootstrap": lambda: fit.bootstrap(0, resamples).interval(),
        "kernel_regression": lambda: jboot.kernel_regression(X, y).fitted,
        "band": lambda: fit.band(0, np.linspace(0, 1, 100), n_resamples=resamples),
    }[job]
    began = time.perf_counter()
    try:
        first, warm = first_and_warm(call, 3)
        cells = f"{first:.1f} | {1e3 * warm:,.0f}"
    except ValueError:
        cells = f"refused in {time.perf_counter() - began:.1f} |"
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    sizes = " | ".join(f"{size:,}" if size else "" for size in (n, p, resamples))
    print(f"| {job} | {sizes} | {cells} | {megabytes:,.0f} |")


if len(sys.argv) > 1:
    measure(sys.argv[1], *map(int, sys.argv[2:]))
else:
    print(
        "| job | n | p | B | first call (s) | warm (ms) | peak (MB) |\n|---|" + "--:|" * 6,
        flush=True,
    )
    for case in CASES:
        subprocess.run([sys.executable, __file__, *map(str, case)], check=True)
