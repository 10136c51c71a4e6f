"""Timing within one process."""

import time

import jax
import numpy as np


def first_and_warm(call, repeats=15):
    """Seconds of the first call, and the median of the later ones."""
    times = []
    while len(times) < 2 or (len(times) <= repeats and sum(times[1:]) < 1):
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return times[0], float(np.median(times[1:]))
