"""The time of a bootstrap with each interval that may resample the resamples."""

import jax.numpy as jnp
import numpy as np
from timing import first_and_warm

import jboot

METHODS = ("bca", "studentized", "calibrated")


def correlation(x, y):
    return jnp.corrcoef(x, y)[0, 1]


def timed(data, method):
    first, warm = first_and_warm(
        lambda: jboot.bootstrap(0, correlation, data).interval(0.95, method)
    )
    return f"{1e3 * warm:.0f} ms ({first:.1f} s)"


print("| n |", " | ".join(METHODS), "|\n|--:|" + "--:|" * len(METHODS))
for n in (10, 50, 200):
    data = tuple(np.random.default_rng(n).exponential(size=(2, n)))
    print(f"| {n} |", " | ".join(timed(data, method) for method in METHODS), "|", flush=True)
